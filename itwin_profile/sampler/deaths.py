"""Finds out how a trainer has died, although it is our parent and so cannot be waited for."""

import ctypes
import fcntl
import os
import re
import signal
import struct
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from itwin_profile.common.log import suppress_and_log
from itwin_profile.recording import endings

# The kernel sends this when the thread that started us ends. Block it before any thread starts.
PARENT_DEATH_SIGNAL = signal.SIGRTMAX - 2
_PR_SET_PDEATHSIG = 1
# From Linux 6.15, a pidfd keeps the exit status (include/uapi/linux/pidfd.h).
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("Q52xi")  # the mask, and the status
_REAPING_S = 0.3
_SCONTROL_TIMEOUT_S = 3.0
_END_TIME_SLACK_S = 60.0  # Slurm checks time limits twice a minute.


class ParentWatch:
    """An older kernel shows the status only while the process frees its memory. For a trainer, that is enough."""

    def __init__(self, pid: int) -> None:
        self.died_at: float | None = None  # Unix time
        self._pid, self._status = pid, 0
        self._pidfd: int | None = None
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
        threading.Thread(target=self._wait, name="itwin-profile-parent", daemon=True).start()

    def fatal_signal(self) -> str | None:
        """Once it is gone."""
        deadline = time.monotonic() + _REAPING_S
        while not (self._status or self._read_status()) and time.monotonic() < deadline:
            time.sleep(0.02)
        with suppress(ValueError):  # It has exited, or the signal has no name.
            return signal.Signals(self._status & 0x7F).name
        return None

    def _wait(self) -> None:
        with suppress_and_log("cannot watch the trainer"):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(PARENT_DEATH_SIGNAL))
            while not self._status:
                signal.sigwaitinfo([PARENT_DEATH_SIGNAL])
                self._read_status()
                self.died_at = time.time()

    def _read_status(self) -> bool:
        with suppress(OSError, ValueError, IndexError):
            self._status = self._status or int(Path(f"/proc/{self._pid}/stat").read_bytes().split()[-1])
        with suppress(OSError):  # The kernel is older.
            if self._pidfd is not None and not self._status:
                info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
                mask, self._status = _PIDFD_INFO.unpack(info)
                return bool(mask & _PIDFD_INFO_EXIT)
        return bool(self._status)


def slurm_reason(asks_controller: bool) -> str | None:
    """Why Slurm has sent SIGTERM, as a kind of ending."""
    with suppress(KeyError, ValueError):  # Slurm has set it since 23.02.
        if 0 <= time.time() - int(os.environ["SLURM_JOB_END_TIME"]) < _END_TIME_SLACK_S:
            return endings.TIME_LIMIT
    if asks_controller:
        with suppress_and_log("Slurm does not tell the job's state"):
            command = ["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]]
            return reason_in(
                subprocess.run(command, capture_output=True, text=True, timeout=_SCONTROL_TIMEOUT_S).stdout
            )
    return None


def reason_in(job: str) -> str | None:
    """From the output of `scontrol show job`. A pre-emption and a requeue are neither kind."""
    fields = dict(re.findall(r"\b(JobState|Reason|PreemptTime|Restarts)=(\S+)", job))
    if fields.get("Reason") == "TimeLimit" or fields.get("JobState") == "TIMEOUT":
        return endings.TIME_LIMIT
    is_requeued = fields.get("Restarts", "0") != os.environ.get("SLURM_RESTART_COUNT", "0")
    is_taken_away = is_requeued or fields.get("PreemptTime", "None") != "None"
    is_ending = fields.get("JobState") in ("CANCELLED", "COMPLETING") and fields.get("Reason") == "None"
    return endings.CANCELLED if is_ending and not is_taken_away else None
