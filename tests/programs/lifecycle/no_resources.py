"""Trains where no thread can be started, or else where the savedir hangs: no_resources.py threads|disk"""

import _thread
import sys
import time


def refuse(*arguments):
    raise RuntimeError("can't start new thread")


if sys.argv[1] == "threads":
    _thread.start_new_thread = refuse

from itwin_profile import GPUMonitor  # noqa: E402

with GPUMonitor(
    on_collect=print, savedir="hangs" if sys.argv[1] == "disk" else "kept", flush_timeout=2, finish_timeout=2
):
    time.sleep(0.5)
print("trained")
