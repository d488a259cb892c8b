"""What the analysis finds. Field names are the keys of `summary --json`, and None is an unknown figure."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from itwin_profile.analysis.hangs import StackGroup
from itwin_profile.analysis.thresholds import BUSY_ENOUGH_PERCENT
from itwin_profile.common.arithmetic import percent_of
from itwin_profile.common.kinds import KINDS, OPPORTUNITIES
from itwin_profile.common.units import format_duration
from itwin_profile.recording import endings
from itwin_profile.recording.profile import SensorTraits


@dataclass(frozen=True)
class Gap:
    """A stretch with no reading."""

    start_s: float
    seconds: float


@dataclass(frozen=True)
class GPUSummary:
    """One physical GPU, counted once."""

    uuid: str
    name: str
    host: str
    ranks: list[int]
    duration_s: float
    energy_J: float | None
    energy_method: str
    coverage: float  # the share of duration_s that energy_J stands for
    mean_power_W: float | None
    utilization_percent: float | None
    utilization_coverage: float
    peak_memory_MiB: float | None
    shared: bool
    gaps: list[Gap]  # stretches with no reading at all, the longest first
    power_sensor_energy_J: float | None  # the power sensor's own account, as a check on the counter
    sensors_disagree: bool
    quality: list[str]
    # What our reading of the sensors leaves open. Their own gain, about 5% on a real card, comes on top.
    min_energy_J: float | None = None
    max_energy_J: float | None = None
    waiting_s: float | None = None
    idle_power_W: float | None = None  # with a context open; None unless it was seen
    sensors: SensorTraits | None = None


@dataclass(frozen=True)
class PhaseSummary:
    """All occurrences of one phase, over all ranks."""

    name: str
    path: str  # with the phases around it: epoch/validation
    depth: int
    count: int
    duration_s: float
    gpu_energy_J: float | None
    gpu_utilization_percent: float | None
    coverage: float
    reason: str | None  # why there is no energy
    gpu_time_s: float | None = None  # from CUDA events


@dataclass(frozen=True)
class EpochSummary:
    """One epoch, over all ranks."""

    epoch: int
    duration_s: float
    gpu_energy_J: float | None
    gpu_utilization_percent: float | None
    samples_per_s: float | None
    energy_per_sample_J: float | None
    # What the readings allow. It is given also where they are too few for `gpu_energy_J`.
    min_energy_J: float | None = None
    max_energy_J: float | None = None


@dataclass(frozen=True)
class Cause:
    """The time at one kind of work, and the user's line that it comes from."""

    cause: str
    location: str
    seconds: float
    inside: str | None = None  # the user's innermost line, where that is another
    estimated: bool = False  # The stalls were shorter than the sensor's window.
    min_seconds: float | None = None
    max_seconds: float | None = None
    source: str | None = None  # the text of the innermost line, with its string literals blanked

    @property
    def is_undecided(self) -> bool:
        """Whether the readings allow less than half of the estimate."""
        return self.estimated and self.min_seconds is not None and self.min_seconds < self.seconds / 2


@dataclass(frozen=True)
class Failure:
    """The exception that ended a rank's call."""

    error: str  # its type
    location: str
    source: str


@dataclass(frozen=True)
class Ending:
    """Why a job died, or that it hangs."""

    kind: str
    message: str
    advice: str
    rank: int | None = None  # the one that caused it; None where none did, or we cannot tell which
    location: str | None = None
    source: str | None = None
    signal: str | None = None
    last_step: int = 0
    lost_gpu_hours: float | None = None  # since the last checkpoint that we saw, or else since the attempt began
    loss: str = ""  # that, as a sentence
    is_failure: bool = False  # whether it ended itself, with an error
    groups: list[StackGroup] = field(default_factory=list)  # of a hang's ranks

    @property
    def title(self) -> str:
        return _ENDING_TITLES.get(self.kind) or ("The job failed." if self.is_failure else "The job was killed.")


def ending_state(kind: str, is_failure: bool) -> str:
    """In a word or three, for a table."""
    if kind in (endings.EXCEPTION, endings.SIGNAL, endings.UNKNOWN):
        return "failed" if is_failure or kind == endings.EXCEPTION else "killed"
    return kind.replace("_", " ").replace("gpu", "GPU")


_ENDING_TITLES = {
    endings.EXCEPTION: "The job failed.",
    endings.GPU_OUT_OF_MEMORY: "The job ran out of GPU memory.",
    endings.HOST_OUT_OF_MEMORY: "The job ran out of host memory.",
    endings.HANG: "The job hung.",
    endings.GPU_FAULT: "A GPU failed.",
    endings.DISK_FULL: "The job ran out of disk space.",
    endings.TIME_LIMIT: "The job reached its time limit.",
    endings.CANCELLED: "The job was cancelled.",
    endings.INTERRUPTED: "The job was interrupted.",
}


@dataclass(frozen=True)
class RankSummary:
    """One rank, over all its calls."""

    rank: int
    host: str
    complete: bool
    duration_s: float
    gpu_energy_J: float | None  # A GPU that ranks share counts for each here.
    gpu_utilization_percent: float | None
    idle_s: float | None
    collective_s: float | None
    steps: int
    idle: list[Cause]
    waiting_s: float | None = None
    unmeasured_s: float | None = None
    outcome: str | None = None  # of its last call: returned, raised or killed; None while it runs
    failure: Failure | None = None


@dataclass(frozen=True)
class Finding:
    """Something worth changing, with its evidence and its cost."""

    kind: str
    rank: int | None
    message: str  # evidence, cost and advice, as sentences
    evidence: str
    advice: str
    seconds: float | None
    energy_J: float | None
    stack: list[str] | None = None
    expected_speedup: float | None = None  # of the steady state, if the advice is followed
    location: str | None = None  # the line that costs the time,
    source: str | None = None  # and its text
    # What the speed-up would save in a job like this one:
    saved_gpu_hours: float | None = None
    saved_energy_J: float | None = None
    saved_cost: float | None = None
    edit: str | None = None  # the change as code, where it is one line,
    edit_location: str | None = None  # and where to make it
    changes_results: bool = False

    @property
    def title(self) -> str:
        return KINDS[self.kind].title


@dataclass(frozen=True)
class Opportunity:
    """A way to do the same training with less of the GPU's work. Its gain is a range."""

    kind: str
    evidence: str
    advice: str
    min_speedup: float
    max_speedup: float
    basis: str  # where that range comes from
    changes_results: bool = False
    location: str | None = None
    source: str | None = None
    edit: str | None = None  # the change as code
    message: str = ""  # all of it, as sentences

    @property
    def title(self) -> str:
        return OPPORTUNITIES[self.kind]


@dataclass(frozen=True)
class Steady:
    """A job's figures after its start-up and first steps, and up to its last step."""

    steps: int
    duration_s: float
    step_time_s: float | None  # the median
    step_time_p95_s: float | None
    steps_per_s: float
    samples_per_s: float | None
    tokens_per_s: float | None
    energy_per_step_J: float | None
    energy_per_sample_J: float | None
    energy_per_token_J: float | None
    gpu_utilization_percent: float | None
    mfu_percent: float | None
    mfu_basis: str | None  # the peak that it is a share of, or why there is no figure
    tensor_activity_percent: float | None
    gpu_step_time_s: float | None  # the median, from CUDA events
    noise_percent: float  # the standard error of the rates
    time_spent: list[Cause]  # by the training thread
    idle: list[Cause]
    waiting_s: float | None = None  # a GPU's mean
    cycles: int = 0  # of steps and other work, such as an evaluation; 0 for a job that has none
    step_allocation_MiB: float | None = None  # what a usual step allocates on the GPU, which grows with its batch
    estimated_mfu_percent: float | None = None  # tensor activity times the clock's share of its highest

    @property
    def working_percent(self) -> float | None:
        """The share of the time in which the GPUs were neither idle nor waiting."""
        if self.gpu_utilization_percent is None:
            return None
        return max(self.gpu_utilization_percent - 100 * (self.waiting_s or 0) / self.duration_s, 0.0)


@dataclass(frozen=True)
class Footprint:
    """A job's carbon and electricity cost, and what they count."""

    energy_kWh: float
    carbon_g: float | None
    cost: float | None
    counted: str


@dataclass(frozen=True)
class Request:
    """One resource that a job asked Slurm for: on each node, or in seconds."""

    resource: str  # memory_MiB, cores, time_s or gpus
    asked: float
    used: float
    line: str | None  # for the batch script; None where the request should stay


@dataclass(frozen=True, repr=False)
class Summary:
    """A job's figures and sentences, which every view shows."""

    job_id: str
    complete: bool
    running: bool
    failed: bool
    simulated: bool
    verdict: str
    started_at: float | None  # Unix time
    strategy: str | None
    world_size: int
    missing_ranks: list[int]
    duration_s: float
    gpu_hours: float
    gpu_energy_J: float | None
    gpu_utilization_percent: float | None
    cpu_energy_J: float | None
    idle_s: float | None
    collective_s: float | None
    steps: int
    samples: int
    tokens: int
    steps_per_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    energy_per_step_J: float | None
    energy_per_sample_J: float | None
    energy_per_token_J: float | None
    footprint: Footprint | None
    gpus: list[GPUSummary]
    ranks: list[RankSummary]
    phases: list[PhaseSummary]
    epochs: list[EpochSummary]
    idle: list[Cause]
    time_spent: list[Cause]  # where the training thread was, GPU busy or not
    findings: list[Finding]
    quality: list[str]
    waiting_s: float | None = None  # in which the GPU read as busy but drew about its idle power
    unmeasured_s: float | None = None  # for which there is no utilisation: neither busy nor idle
    gpu_energy_coverage: float | None = None  # the share of the GPUs' time that gpu_energy_J stands for
    gpu_utilization_coverage: float | None = None
    warmup_s: float = 0.0  # before the loggers' curves begin; every figure here covers the whole call
    name: str | None = None
    restarts: int = 0  # after a requeue, a kill or a failure
    knows_all_ranks: bool = True  # False where the job may have had ranks that nothing measured
    startup_s: float | None = None  # until the first step; None with no steps
    steady: Steady | None = None
    gpu_cost: float | None = None  # at gpu_hour_price
    follows_job: bool = True  # False for readings that are made up whatever the job does
    outcome: str | None = None  # the job's: returned, raised or killed; None while it runs
    damaged: bool = False  # whether a part of the recording could not be read
    launch_s: float = 0.0  # in which its command ran, and no rank did
    headline: str = ""  # the verdict in a few words. Where there is a steady state, it is of that.
    headline_detail: str = ""
    step_basis: str | None = None  # what was taken for a step
    padding_percent: float | None = None  # None where no mask tells it
    tokens_include_padding: bool = False  # whether they may, since they are counted from batches with no mask
    count_notes: tuple[str, ...] = ()  # which counts are unknown, and how to get them
    ending: Ending | None = None  # None while the job runs, or if it has succeeded
    hang: Ending | None = None  # of a job that still runs
    repeated_gpu_hours: float | None = None  # that were done again after restarts; None where no checkpoint was seen
    idle_gpu_hours: float | None = None  # idle, or waiting at idle power
    peak_host_memory_MiB: float | None = None  # of the fullest node
    opportunities: Sequence[Opportunity] = ()  # the largest first
    slurm_requests: Sequence[Request] = ()
    node_energy_J: float | None = None  # of its whole nodes, the GPUs included; None unless each node tells it
    node_energy_source: str | None = None
    straggler_steady: Steady | None = None  # of the rank that holds up the others

    @property
    def state(self) -> str:
        if self.running:
            return "running"
        if self.ending:
            return ending_state(self.ending.kind, self.ending.is_failure)
        return "complete" if self.complete else "incomplete"

    @property
    def knows_idle_time(self) -> bool:
        return self.idle_s is not None and self.follows_job

    @property
    def run_s(self) -> float:
        """What work, waiting, idle and unmeasured time add up to: a rank's mean time, and the launch's."""
        ranks_s = sum(rank.duration_s for rank in self.ranks) / len(self.ranks) if self.ranks else 0.0
        return ranks_s + self.launch_s

    @property
    def measured_s(self) -> float:
        """The part of `run_s` for which there is a utilisation."""
        return max(self.run_s - (self.unmeasured_s or 0.0), 0.0)

    @property
    def work_s(self) -> float:
        return max(self.measured_s - (self.idle_s or 0.0) - (self.waiting_s or 0.0), 0.0)

    @property
    def idle_percent(self) -> float:
        """Of the measured time, as the next two are."""
        return min(percent_of(self.idle_s, self.measured_s) or 0.0, 100.0)

    @property
    def waiting_percent(self) -> float:
        return min(percent_of(self.waiting_s, self.measured_s) or 0.0, 100.0)

    @property
    def work_percent(self) -> float:
        return max(100 - self.idle_percent - self.waiting_percent, 0.0)

    @property
    def is_busy(self) -> bool:
        """In the steady state, where there is one."""
        steady_percent = self.steady.working_percent if self.steady else None
        percent = self.work_percent if steady_percent is None else steady_percent
        return self.knows_idle_time and percent >= BUSY_ENOUGH_PERCENT

    def share_of_run(self, seconds: float) -> float:
        return min(max(seconds, 0.0) / self.run_s, 1.0) if self.run_s else 0.0

    def __repr__(self) -> str:
        return f"Summary of {self.job_id}: {self.verdict}"

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return to_json(self)


def to_json(result: Any) -> dict[str, Any]:
    return dict(_tidy(asdict(result)))


def format_cause_time(cause: Cause) -> str:
    """Such as "6.0 s", "~6.0 s" for an estimate, or "up to 6.0 s" where the readings cannot decide."""
    if cause.is_undecided:
        least = (
            f"{format_duration(cause.min_seconds)} to" if (cause.min_seconds or 0) >= 0.25 * cause.seconds else "up to"
        )
        return f"{least} {format_duration(cause.max_seconds)}"
    return f"~{format_duration(cause.seconds)}" if cause.estimated else format_duration(cause.seconds)


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return round(value, 3) if abs(value) >= 100 else float(f"{value:.6g}")
    return value
