"""What a recording holds of how a process stopped: the kinds of ending, and the state of one that stands still."""

from dataclasses import dataclass, field

EXCEPTION = "exception"
GPU_OUT_OF_MEMORY = "gpu_out_of_memory"
HOST_OUT_OF_MEMORY = "host_out_of_memory"
HANG = "hang"
GPU_FAULT = "gpu_fault"
DISK_FULL = "disk_full"
TIME_LIMIT = "time_limit"
CANCELLED = "cancelled"
INTERRUPTED = "interrupted"
SIGNAL = "signal"
UNKNOWN = "unknown"

Collectives = dict[str, list[int]]  # for each process group: how many a rank has enqueued, and completed


@dataclass
class Stillness:
    """A process that has shown no sign of life since `start_s`. Each stack has its outermost frame first."""

    start_s: float = 0.0
    limit_s: float = 0.0  # after which that is longer than any ordinary pause
    end_s: float | None = None  # when it moved again
    last_step: int = 0
    location: str | None = None
    source: str | None = None
    cause: str | None = None
    waits_for_ranks: bool = False  # by its stack or its GPU
    gpu: str | None = None  # idle or spinning
    holds_lock: bool = False  # whether native code holds the interpreter lock
    is_patient: bool = False  # whether it is at work that may well take long
    stack: list[str] = field(default_factory=list)
    other_stacks: list[list[str]] = field(default_factory=list)  # of its other threads
    worker_lines: list[str] = field(default_factory=list)  # at which a DataLoader's workers are
    collectives: Collectives | None = None
