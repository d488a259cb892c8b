"""What the trainer and its sampler tell each other. Instants are those of `time.monotonic()`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from itwin_profile.ranks import JobIdentity, Rank
from itwin_profile.settings import Settings

if TYPE_CHECKING:
    from itwin_profile.loggers.entries import Entry
    from itwin_profile.loggers.mlflow_target import MLflowTarget

PhasePath = tuple[str, ...]
EPOCH = "epoch"  # the name of the phase that is also logged each time
TRACKER = "MLflow"  # its name among the destinations
COLLECTOR = "on_collect"


class Span(NamedTuple):
    """One occurrence of a phase, and the progress that its thread made in it."""

    path: PhasePath
    occurrence: int  # from 0
    start: float
    end: float
    steps: int
    samples: int
    tokens: int


@dataclass
class Progress:
    steps: int = 0
    samples: int = 0
    tokens: int = 0
    last_step_at: float = 0.0
    tallies: dict[PhasePath, tuple[int, float]] = field(default_factory=dict)  # count, seconds
    ended: list[Span] = field(default_factory=list)
    running: list[Span] = field(default_factory=list)

    def totals(self) -> "Progress":
        return Progress(self.steps, self.samples, self.tokens, self.last_step_at, dict(self.tallies))


DATA_LOADING = "data loading"
CHECKPOINTING = "checkpointing"
WAITING_FOR_RANKS = "waiting for other ranks"
BACKWARD = "backward pass"
TOP_LEVEL = "top-level code"


class Site(NamedTuple):
    """What the training thread was doing, and on which of the user's lines."""

    activity: str  # host, compute, gpu_wait or collective
    cause: str
    location: str
    inside: str = ""  # the user's innermost line, where a library called back into their code

    @property
    def has_known_cause(self) -> bool:
        """Whether `cause` names a kind of work, and not one of the user's functions."""
        return self.cause in (CHECKPOINTING, "logging", "compilation") or (
            " " in self.cause and self.cause != TOP_LEVEL
        )


DENSE_SAMPLE_PERIOD_S = 0.02
MAX_DENSE_SAMPLE_GAP_S = 0.09


class StackSample(NamedTuple):
    at: float
    seconds: float
    site: Site


class TorchDevice(NamedTuple):
    """A device on which torch holds memory. Older releases give neither UUID nor PCI address."""

    ordinal: int
    uuid: str | None
    pci: tuple[int, int, int] | None


# From the trainer


class Begin(NamedTuple):
    at: float
    unix_time: float


class Assignment(NamedTuple):
    """What one sampler measures, and where it records."""

    settings: Settings
    rank: Rank
    job: JobIdentity
    call_id: str
    trainer_pid: int
    strategy: str
    resumes: Begin | None = None  # set for a sampler that replaces a dead one
    ended_at: float | None = None  # set for one that only closes the recording of a call that is over
    read_gpus: bool = True


class Attach(NamedTuple):
    """Start delivering to one more destination: MLflow, a pickled logger, or (None) back to the trainer."""

    name: str
    destination: "MLflowTarget | bytes | None"
    delivered: tuple[int, int] = (0, 0)


class Update(NamedTuple):
    at: float
    progress: Progress
    stack_samples: list[StackSample]
    stack: list[str]
    torch_devices: list[TorchDevice]
    outcome: str | None = None  # "returned" or "raised", in the last update


# From the sampler


class Ready(NamedTuple):
    stop_flag_address: str


class Heartbeat(NamedTuple):
    driver_silent_s: float
    has_last_update: bool = False
    wants_dense_samples: bool = False  # of the stack


class Notice(NamedTuple):
    text: str


class Delivered(NamedTuple):
    name: str
    position: tuple[int, int]


class Relayed(NamedTuple):
    name: str
    entry: "Entry"


class Done(NamedTuple):
    job_folder: Path
    brief: str
    undelivered: list[str]
