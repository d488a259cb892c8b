"""The one policy for a destination that fails: what is tried again, how soon, and what is skipped."""

import random
import time
from collections.abc import Callable

from itwin_profile.common.log import Warn, log_error
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ProfileError

_MAX_ATTEMPTS = 3  # for an error that does not say whether it will pass
_PATIENCE_S = 900.0  # with such errors, for a logger that can catch up from the recording
_FIRST_PAUSE_S = 0.2
EVERYTHING = "the rest"  # what is skipped when a destination as a whole fails
_jitter = random.Random()  # Not the global one, whose sequence the user may have seeded.


class OutageError(ProfileError):
    """A destination cannot be reached, is overloaded, or wants credentials that may yet come."""


class NotYetError(OutageError):
    """Something is to be tried again soon, with no warning."""


class RefusedError(ProfileError):
    """A destination has understood a request, and will never take it."""


_PASSING = (OutageError, ConnectionError, TimeoutError)
_LASTING = (RefusedError, ValueError, TypeError, LookupError, AttributeError, NotImplementedError)


def backoff_s(failures: int, max_s: float) -> float:
    """The pause after some failures in a row. It is scattered, so that a thousand ranks do not return at once."""
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures - 1, 20), max_s) * _jitter.uniform(0.6, 1)


class FailurePolicy:
    """Sorts one destination's failures into those that pass and those that last."""

    def __init__(self, destination: str, warn: Warn) -> None:
        self.destination, self.warn = destination, warn
        self.skipped: set[str] = set()
        self.is_patient = False
        self._unclear_failures, self._failing_since = 0, 0.0
        self._failing: set[str] = set()
        self._warned: set[type] = set()

    def attempt(self, what: str, action: Callable[[], object]) -> bool:
        """Run `action`. A passing failure is raised, to be tried again. A lasting one is skipped, and gives False."""
        try:
            action()
        except _PASSING as error:
            log_error(f"{self.destination}: {what} failed for now", error)
            raise
        except (Exception, SystemExit) as error:
            log_error(f"{self.destination}: {what} failed", error)
            if not isinstance(error, _LASTING):
                self._failing_since = self._failing_since if self._unclear_failures else time.monotonic()
                self._unclear_failures += 1
                self._failing.add(what)
                if self._unclear_failures < _MAX_ATTEMPTS:
                    raise NotYetError(describe(error)) from error
                if self.is_patient and time.monotonic() - self._failing_since < _PATIENCE_S:
                    raise OutageError(describe(error)) from error
            self.skip(what, error)
            return False
        if what in self._failing:  # It did pass, so the next such failure gets its attempts too.
            self._unclear_failures, self._failing = 0, set()
        return True

    def skip(self, what: str, error: BaseException) -> None:
        """Say why, once for each kind of error."""
        if type(error) not in self._warned or what == EVERYTHING:
            self._warned.add(type(error))
            self.warn(f"cannot deliver {what} to {self.destination} ({describe(error)}); it is skipped")
        self.skipped.add(what)
