"""`SamplerHandle`: the trainer's end of one sampler process.

A sampler that has reached a tracker waits for the next call, until the job is finalized. Loading MLflow and opening a
local store take seconds, which a job of many calls thus pays once.
"""

import os
import sys
from contextlib import suppress

from itwin_profile.loggers.mlflow.client import tracker_variables
from itwin_profile.monitor.helper_process import HelperProcess
from itwin_profile.sampler.main import run_sampler
from itwin_profile.sampler.protocol import SamplerConfig, Track, Variables

_waiting: list["SamplerHandle"] = []
os.register_at_fork(after_in_child=_waiting.clear)


class SamplerHandle(HelperProcess):
    """One sampler process, and what it has told us of the call in hand."""

    _variables: dict[str, str]  # of the trackers, as the sampler has them

    def __init__(self, config: SamplerConfig) -> None:
        self._inherited = _inheritance()
        self._begin_call(config)
        super().__init__("sampler", run_sampler, config)

    @classmethod
    def for_call(cls, config: SamplerConfig) -> "SamplerHandle":
        """One that waits, if a new one would inherit nothing else. Else a new one."""
        with suppress(IndexError):
            while sampler := _waiting.pop():
                with suppress(OSError):  # It has died.
                    if sampler._inherited == _inheritance():
                        sampler._begin_call(config)
                        sampler.send(config)
                        return sampler
                sampler.close()
        return cls(config)

    def keep_for_next_call(self) -> None:
        _waiting.append(self)

    def send_variables(self) -> None:
        """Pass on what has changed in the variables with which trackers are reached."""
        before, now = self._variables, tracker_variables()
        if changed := {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}:
            self.send(Variables(changed))
            self._variables = now

    def _begin_call(self, config: SamplerConfig) -> None:
        self._variables = {name: value for name, value in tracker_variables().items() if os.environ.get(name) == value}
        self.stop_flag_address: str | None = None
        self.unanswered_updates = 0
        self.driver_silent_s = 0.0
        self.has_last_update = False
        self.is_informed = config.resumes is None  # of the epochs that ended before it started
        self.attached: set[str] = set()
        self.track = Track(None)


def end_waiting_samplers() -> None:
    with suppress(IndexError):
        while True:
            _waiting.pop().close()


def _inheritance() -> tuple[object, ...]:
    """What a new process takes from this one."""
    folder = None
    with suppress(OSError):  # It has been deleted.
        folder = os.getcwd()
    return dict(os.environ), folder, tuple(sys.path)
