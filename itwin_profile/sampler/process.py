"""The first code that runs in the sampler process."""

import gc
import signal
import sys
from contextlib import suppress

from itwin_profile.children import exit_now
from itwin_profile.messages import Assignment

# These come to a whole process group, or Slurm step. The trainer decides what they mean, and we follow it.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(descriptor: int, assignment: Assignment) -> None:
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # They have been blocked since before the process began.
    sys.setswitchinterval(0.001)  # Readings stay punctual while another thread imports mlflow.
    gc.set_threshold(20_000)  # A full collection holds up the readings for 0.1 s once mlflow is loaded.

    from itwin_profile.redaction import describe
    from itwin_profile.sampler.body import profile_gpu_utilization
    from itwin_profile.sampler.link import TrainerLink
    from itwin_profile.stop_flag import serve_stop_flag

    stop_flag, address = serve_stop_flag()
    link, rank, exit_code = TrainerLink(descriptor, assignment, address), assignment.rank, 0
    try:
        profile_gpu_utilization(stop_flag, rank.local_rank, rank.global_rank, None, link=link)
    except Exception as error:
        exit_code = 1
        with suppress(Exception):
            link.notify(f"the sampler failed ({describe(error)})")
    link.close()
    exit_now(exit_code)
