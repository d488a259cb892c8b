"""Terminates children as soon as they are forked, as a pool does with its workers."""

import multiprocessing
import signal
import time

from scripted import tell

from itwin_profile import GPUMonitor

exit_codes = set()
with GPUMonitor():
    for _ in range(50):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
        child.start()
        child.terminate()
        child.join()
        exit_codes.add(child.exitcode)
tell(exit_codes=list(exit_codes), blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
