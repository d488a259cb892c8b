"""The lines of the user's code, as a recording names them."""

from typing import NamedTuple

DATA_LOADING = "data loading"
CHECKPOINTING = "checkpointing"
WAITING_FOR_RANKS = "waiting for other ranks"
BACKWARD = "backward pass"
GRADIENT_HOOK = "a gradient hook"
TOP_LEVEL = "top-level code"
START_UP = "start-up"
COMPILATION = "compilation"
GARBAGE_COLLECTION = "garbage collection"
LOGGING = "logging"
COPY_TO_GPU = "copying to the GPU"
COPY_FROM_GPU = "copying from the GPU"
OTHER_THREAD = "work on another thread"  # that training waits for
WAITING_FOR_OTHERS = "waiting for another thread or process"  # whose own line is not known
# Functions of libraries whose being on the stack tells how a job computes.
DATA_PARALLEL = "torch.nn.parallel.data_parallel:forward"
TELLING_FUNCTIONS = frozenset([DATA_PARALLEL])

DENSE_SAMPLE_PERIOD_S = 0.02
MAX_DENSE_SAMPLE_GAP_S = 0.09


class CodeLocation(NamedTuple):
    """What the training thread was doing, and on which of the user's lines."""

    activity: str  # host, compute, copy, gpu_wait, collective, or wait for a thread or process
    cause: str
    location: str
    inside: str = ""  # the user's innermost line, where a library called back into their code

    @property
    def has_known_cause(self) -> bool:
        """Whether `cause` names a kind of work, and not one of the user's functions."""
        return self.cause in (START_UP, LOGGING, CHECKPOINTING, COMPILATION) or (
            " " in self.cause and self.cause != TOP_LEVEL
        )


class LocationTotals(NamedTuple):
    """The training thread's time at one place in the code."""

    seconds: float = 0.0
    idle_s: float = 0.0  # in sensor windows that were idle throughout
    mixed_s: float = 0.0  # in windows that were partly idle,
    mixed_idle_s: float = 0.0  # and the same weighted by how idle they were

    def plus(self, other: "LocationTotals") -> "LocationTotals":
        return LocationTotals(*(own + theirs for own, theirs in zip(self, other, strict=True)))


Sites = dict[CodeLocation, LocationTotals]


def add_sites(*parts: Sites) -> Sites:
    sites: Sites = {}
    for part in parts:
        for site, totals in part.items():
            sites[site] = sites.get(site, LocationTotals()).plus(totals)
    return sites


def total_idle_s(sites: Sites) -> float:
    """All the idle time that the sensor saw at these lines."""
    return sum(totals.idle_s + totals.mixed_idle_s for totals in sites.values())
