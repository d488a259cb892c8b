"""A job as it stands now. A refresh reads only what has been recorded since the last one."""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.followed import FollowedStream
from itwin_profile.analysis.results import Summary
from itwin_profile.analysis.summary import summarize, summarize_calls
from itwin_profile.common.arithmetic import mean_of_known, total
from itwin_profile.common.units import format_duration, format_ranks
from itwin_profile.identity.job import Job
from itwin_profile.recording.events import Event
from itwin_profile.recording.layout import StreamFiles, find_streams
from itwin_profile.recording.reader import Recording, open_stream, read_streams
from itwin_profile.recording.samples import or_none
from itwin_profile.timeline.calls import Call, with_ranks
from itwin_profile.timeline.traces import Array, recorded_devices

_STALE_MARGIN_S = 5.0  # beyond the source's own pace, for a busy machine or a network disk


class State(enum.Enum):
    """What a live view says of a job."""

    WAITING = "Waiting"
    LIVE = "Live"
    HANGING = "Hanging"
    STALE = "Stale"
    RANK_STOPPED = "Rank stopped"
    SOURCE_DOWN = "Source down"
    FINISHED = "Finished"
    FAILED = "Failed"
    STOPPED = "Stopped"


class SourceProblem(NamedTuple):
    """Why Prometheus gives no readings."""

    message: str
    is_down: bool  # False where the source answers, but has nothing new


@dataclass(frozen=True)
class LiveGPU:
    """A GPU's latest values, which are None once they are stale."""

    uuid: str
    label: str
    name: str
    age_s: float | None  # of its last reading
    is_stale: bool
    utilization_percent: float | None
    power_W: float | None
    memory_used_MiB: float | None
    sensor_uuid: str
    has_stopped: bool = False  # whether its rank has


@dataclass(frozen=True)
class JobStatus:
    """A job at one moment."""

    state: State
    detail: str
    summary: Summary | None = None  # None until there is a sample
    gpus: tuple[LiveGPU, ...] = ()
    phase: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in (State.FINISHED, State.FAILED, State.STOPPED)

    @property
    def power_W(self) -> float | None:
        """None while a GPU is stale, since the sum would lack it."""
        by_sensor = {gpu.sensor_uuid: gpu.power_W for gpu in self.gpus if gpu.power_W is not None}
        return None if any(gpu.is_stale for gpu in self.gpus) else total(list(by_sensor.values()))

    @property
    def utilization_percent(self) -> float | None:
        return mean_of_known(gpu.utilization_percent for gpu in self.gpus)


class LiveJob:
    """Follows a job, whose `folder` need not exist yet. `ask_source` is for a caller that writes it from Prometheus."""

    def __init__(
        self,
        folder: Path,
        ask_source: Callable[[], SourceProblem | None] | None = None,
        prices: dict[str, float] | None = None,
    ) -> None:
        self.folder, self._ask_source, self._prices = folder, ask_source, prices
        self._followed: dict[StreamFiles, FollowedStream] = {}
        self._final: tuple[object, Summary] | None = None  # with what had been read when it was made
        self._other_streams: set[StreamFiles] = set()

    @property
    def streams(self) -> list[FollowedStream]:
        """The ranks' streams that have samples, oldest first."""
        return [followed for followed in self._started if followed.rank is not None]

    def even_calls(self) -> list[Call]:
        """The whole job, in cells that a chart can show."""
        return with_ranks(followed.even_call() for followed in self._started)

    def refresh(self, now: float | None = None) -> JobStatus:
        self._read_new()
        now, job = now or time.time(), Job.of(followed.stream for followed in self._followed.values())
        for followed in self._followed.values():
            followed.rank = job.rank_of(followed.stream)
        running = [
            followed
            for followed in self._followed.values()
            if self._ask_source or job.facts_of(followed.stream).is_live
        ]
        problem = self._ask_source() if self._ask_source else _recorded_problem(running)
        if self._followed and not (self._ask_source or job.is_running):
            return self._ended(job, now)
        if not self.streams:
            state = State.SOURCE_DOWN if problem and problem.is_down else State.WAITING
            return JobStatus(state, problem.message if problem else "Nothing has been recorded yet.")

        calls = with_ranks(followed.call() for followed in self._started)
        summary = summarize_calls(self.folder.name, calls, self._prices)
        stopped = [] if self._ask_source else self._stopped(job)
        running_ranks = [followed for followed in self.streams if followed in running]
        gpus = _latest_gpus(running_ranks, now)
        state, detail = _state(running_ranks, gpus, problem, now)
        if stopped and running_ranks:
            state, detail = State.RANK_STOPPED, f"{_who_stopped(stopped, now)} The others still run."
            lost = (gpu for gpu in _latest_gpus(stopped, math.inf) if gpu.uuid not in {live.uuid for live in gpus})
            gpus += tuple(replace(gpu, has_stopped=True) for gpu in lost)
        elif summary.hang:
            state = State.HANGING
        elif not any(followed.rank is not None for followed in running):
            state, detail = State.WAITING, "The command still runs, and none of its ranks does."
        return JobStatus(state, detail, summary, gpus, _phase(running_ranks, now))

    @property
    def _started(self) -> list[FollowedStream]:
        started = (followed for followed in self._followed.values() if len(followed.rows))
        return sorted(started, key=lambda followed: followed.stream.start.unix_time)

    def _stopped(self, job: Job) -> list[FollowedStream]:
        """The last stream of each rank that has raised or was killed, and has not been started again."""
        failed = [facts for facts in job.last_calls if facts.outcome in ("raised", "killed")]
        return [followed for followed in self._followed.values() if job.facts_of(followed.stream) in failed]

    def _read_new(self) -> None:
        for files in set(find_streams(self.folder)) - self._followed.keys() - self._other_streams:
            if (stream := open_stream(files)) is None:
                continue
            is_copy = any(stream.identity == followed.stream.identity for followed in self._followed.values())
            if stream.start.kind == "measurement" and not is_copy:
                self._followed[files] = FollowedStream(files, stream.start)
            else:
                self._other_streams.add(files)
        for followed in self._followed.values():
            followed.read_new()

    def _ended(self, job: Job, now: float) -> JobStatus:
        """From the whole recording, once, so that the figures are those of `itwin-profile summary`."""
        # A stream's files reach the disk one after the other, and its end may come before its last rows.
        read = [
            (followed.duration_s, followed.stream.outcome, followed.stream.profile)
            for followed in self._followed.values()
        ]
        if self._final is None or self._final[0] != read:
            self._final = (read, summarize(Recording(self.folder, read_streams(self.folder)), self._prices))
        summary = self._final[1]
        ago = format_duration(max(now - max(followed.stream.ended_at for followed in self._followed.values()), 0))
        if summary.ending:  # Its banner says which rank it was, and why.
            return JobStatus(State.FAILED if summary.failed else State.STOPPED, f"The job ended {ago} ago.", summary)
        if summary.missing_ranks:
            missing = f"The recording stopped {ago} ago, and has nothing from {format_ranks(summary.missing_ranks)}."
            return JobStatus(State.STOPPED, missing, summary)
        return JobStatus(State.FINISHED, f"The job ended {ago} ago.", summary)


def _who_stopped(stopped: list[FollowedStream], now: float) -> str:
    """The first is the likely cause."""
    first, *later = sorted((followed.stream for followed in stopped), key=lambda stream: stream.ended_at)
    how = (
        f"raised {(first.last('failure') or {}).get('error', 'an exception')}"
        if first.outcome == "raised"
        else "stopped"
    )
    clock, ago = (
        time.strftime("%H:%M:%S", time.localtime(first.ended_at)),
        format_duration(max(now - first.ended_at, 0)),
    )
    others = f" Then {format_ranks(followed.global_rank for followed in later)} stopped too." if later else ""
    return f"Rank {first.global_rank} on {first.start.host} {how} at {clock}, {ago} ago.{others}"


def gpu_label(followed: FollowedStream, device: Event) -> str:
    owner = device.get("pod") or device.get("node") or f"rank {followed.rank}"
    return f"{owner}, GPU {device.get('index', '?')}"


def longest_pause_s(followed: FollowedStream, device: Event) -> float:
    """How long a device can go without a reading while all is well."""
    return max(device.get("longest_pause_s", 0.0), 3 * followed.stream.start.settings.probing_interval)


def readings_of(rows: Array, device_number: int) -> Array:
    own = rows[rows["device"] == device_number]
    is_absent = np.isnan(own["power_W"]) & np.isnan(own["utilization_percent"]) & np.isnan(own["memory_used_MiB"])
    return np.asarray(own[~is_absent])


def reading_times(followed: FollowedStream, device: Event, readings: Array) -> Array:
    """As Unix time. A slow source's reading is older than its row."""
    ages_s = readings["age_s"] if "longest_pause_s" in device else 0.0
    return np.asarray(followed.stream.start.unix_time + (readings["elapsed_s"] - ages_s))


def _latest_gpus(running: list[FollowedStream], now: float) -> tuple[LiveGPU, ...]:
    gpus: dict[str, LiveGPU] = {}
    for followed in sorted(running, key=lambda followed: followed.stream.global_rank):
        for number, device in recorded_devices(followed.stream, followed.rows).items():
            last = readings_of(followed.rows, number)[-1:]
            age_s = max(now - float(reading_times(followed, device, last)[0]), 0.0) if len(last) else None
            is_stale = age_s is not None and age_s > longest_pause_s(followed, device) + _STALE_MARGIN_S
            utilization, power, memory = (
                or_none(float(last[column][0])) if len(last) and not is_stale else None
                for column in ("utilization_percent", "power_W", "memory_used_MiB")
            )
            uuid, label = device["uuid"], gpu_label(followed, device)
            if uuid not in gpus or gpus[uuid].is_stale:
                sensor = device["sensor_uuid"] or uuid
                gpus[uuid] = LiveGPU(uuid, label, device["name"], age_s, is_stale, utilization, power, memory, sensor)
    return tuple(gpus.values())


def _recorded_problem(running: list[FollowedStream]) -> SourceProblem | None:
    reports = [event for followed in running if (event := followed.stream.last("source")) and event["problem"]]
    problems = [SourceProblem(event["problem"], event["is_down"]) for event in reports]
    return max(problems, key=lambda problem: problem.is_down, default=None)


def _silence_s(followed: FollowedStream, now: float) -> float:
    """How long the stream has had no new row, or 0 if that is no longer than usual."""
    silence_s = now - followed.stream.start.unix_time - followed.duration_s
    return silence_s if silence_s > longest_pause_s(followed, {}) + _STALE_MARGIN_S else 0.0


def _state(
    running: list[FollowedStream], gpus: tuple[LiveGPU, ...], problem: SourceProblem | None, now: float
) -> tuple[State, str]:
    if problem and problem.is_down:
        return State.SOURCE_DOWN, problem.message
    if stale := [gpu for gpu in gpus if gpu.is_stale]:
        which = "" if len(stale) == len(gpus) else f" from {'; '.join(gpu.label for gpu in stale[:4])}"
        return State.STALE, f"No new reading{which} for {format_duration(min(gpu.age_s or 0 for gpu in stale))}."
    if silence_s := max((_silence_s(followed, now) for followed in running), default=0.0):
        return State.STALE, f"Nothing new has been recorded for {format_duration(silence_s)}."
    if ages_s := [gpu.age_s for gpu in gpus if gpu.age_s is not None]:
        return State.LIVE, f"The last reading is {min(ages_s):.0f} s old."
    kinds = [{event["kind"] for event in followed.stream.events("incident")} for followed in running]
    if running and not problem and all("no_gpu" in own for own in kinds):
        return State.LIVE, "No GPU is measured, so these are the host's figures."
    return State.WAITING, problem.message if problem else "No GPU has given a reading yet."


def _phase(running: list[FollowedStream], now: float) -> str | None:
    """The first rank's."""
    first = min(running, key=lambda followed: followed.stream.global_rank, default=None)
    if first is None or _silence_s(first, now):
        return None
    paths: dict[int, str] = {event["number"]: event["path"] for event in first.stream.events("phase")}
    return paths.get(int(first.rows["phase"][-1]))
