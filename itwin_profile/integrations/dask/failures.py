"""How a job fails, and how a rank's exception reaches the caller."""

import traceback
from dataclasses import dataclass

import cloudpickle

from itwin_profile.common.log import suppress_and_log
from itwin_profile.errors import ProfileError


class RankError(ProfileError, RuntimeError):
    """A rank failed. It is the cause of the rank's own exception, or stands in for one that cannot be pickled."""


class WorkerLostError(RankError):
    """A worker died, or left the cluster, while it ran a rank."""


@dataclass(frozen=True)
class RankFailure:
    """An exception without its frames, which would keep the rank's model and connections alive."""

    pickled: bytes | None
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "RankFailure":
        pickled = None
        if isinstance(error, Exception):  # A rank's SystemExit must not end the caller.
            with suppress_and_log("the rank's exception cannot be pickled"):
                pickled = cloudpickle.dumps(error)
        return cls(pickled, "".join(traceback.format_exception(error)))

    def rebuild(self, where: str) -> Exception:
        origin = RankError(f"{where} failed:\n{self.traceback}")
        with suppress_and_log("the rank's exception cannot be rebuilt"):
            error: Exception = cloudpickle.loads(self.pickled)
            error.__cause__ = origin
            return error
        return origin
