"""One thread per destination, so that none can hold up another, or the sampling."""

import random
import threading
import time

from itwin_profile.delivery.run_tree import RunNotThereYetError
from itwin_profile.delivery.sinks import Sink
from itwin_profile.notices import Notify
from itwin_profile.redaction import describe

TRACKER_PERIOD_S = 5.0
_RETRY_AT_END_S = 0.3


class Courier:
    """Delivers every `period_s`. At the end, one that `persists` keeps trying until it is given up on."""

    def __init__(self, name: str, sink: Sink, period_s: float, notify: Notify, persists: bool = False) -> None:
        self.name = name
        self._sink, self._period_s, self._notify, self._persists = sink, period_s, notify, persists
        self._outcome = ""
        self._ending = threading.Event()
        self._is_abandoned = self._has_complained = self._is_complete = False
        self._thread = threading.Thread(target=self._run, name=f"itwin-profile-{name}", daemon=True)
        self._thread.start()

    def end(self, outcome: str) -> None:
        """Say that nothing more will be written."""
        self._outcome = outcome
        self._ending.set()

    def wait(self, deadline: float) -> bool:
        """Whether everything arrived by the `time.monotonic()` instant `deadline`."""
        self._thread.join(max(deadline - time.monotonic(), 0))
        self._is_abandoned = True
        return self._is_complete

    def _run(self) -> None:
        jitter = random.Random()  # Not the global one, whose sequence the user may have seeded.
        waits = 0
        while not self._is_abandoned:
            has_ended, pause_s = self._ending.is_set(), self._period_s
            try:
                self._sink.deliver(has_ended)
                if has_ended:
                    self._sink.close(self._outcome)
                    self._is_complete = True
                    return
            except RunNotThereYetError:
                waits += 1
                pause_s = min(0.25 * waits, pause_s)
            except (Exception, SystemExit) as error:
                pause_s *= jitter.uniform(0.5, 1)  # A thousand ranks must not all return at once.
                if not self._has_complained:
                    self._has_complained = True
                    self._notify(f"cannot deliver to {self.name} ({describe(error)}); recording goes on")
            if not has_ended:
                self._ending.wait(pause_s)
            elif self._persists:
                time.sleep(_RETRY_AT_END_S)
            else:
                return
