"""A recording as arrays: one trace for each GPU of each call."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from itwin_profile.recording.events import Event
from itwin_profile.recording.metrics import METRICS
from itwin_profile.recording.profile import MIN_BUSY_SHARE, DeviceProfile, PowerLevels, SensorTraits
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.samples import ABSENT, NO_DEVICE, Flag
from itwin_profile.recording.warmup import EPSILON_S, skipped_s

Array = NDArray[Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_SAME_INSTANT_S = 1e-3  # A row's duration has only single precision.
_SHARED_COLUMNS = ("elapsed_s", "duration_s", "flags")
_DEVICE_COLUMNS = (*_SHARED_COLUMNS, "covered_s", "integrated_s", *(each.column for each in METRICS if each.over_gpus))
_HOST_COLUMNS = (*_SHARED_COLUMNS, "phase", *(each.column for each in METRICS if not each.over_gpus))


@dataclass(frozen=True)
class Trace:
    """Columns of `recording.samples.Row`, for one device or for the host."""

    stream: Stream
    columns: dict[str, Array]
    device: Event  # the recording's `device` event; empty for the host

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    @property
    def start(self) -> float:
        return self.stream.start.unix_time

    @property
    def duration_s(self) -> float:
        return float(self["elapsed_s"][-1]) if len(self["elapsed_s"]) else 0.0

    @property
    def sensor_uuid(self) -> str:
        return str(self.device["sensor_uuid"] or self.device["uuid"])

    @cached_property
    def profile(self) -> DeviceProfile:
        """Where the sampler kept no power levels, as under DCGM, they are made from the rows."""
        recorded = DeviceProfile.from_profile(self.stream.profile, self.device["number"])
        if recorded and recorded.power.lowest_W is not None:
            return recorded
        levels = PowerLevels(self.stream.profile.get("lowest_power_W", {}).get(str(self.device["number"])))
        shares, powers_W = self["utilization_percent"] / 100, self["power_W"]
        is_busy = (shares >= MIN_BUSY_SHARE) & (powers_W >= 1)
        # Rows are long, so only one that follows an idle row is sure to be idle throughout.
        if (is_idle := (shares == 0) & (np.r_[1, shares[:-1]] == 0) & (np.cumsum(is_busy) > 0) & (powers_W >= 1)).any():
            levels.idle_W = float(np.median(powers_W[is_idle]))
        seconds = np.maximum(self["duration_s"], self["covered_s"] * ("longest_pause_s" in self.device))[is_busy]
        whole_W, which = np.unique(np.minimum(powers_W[is_busy], 1e5).round(), return_inverse=True)
        busy_s, total_s = np.bincount(which, seconds * shares[is_busy]), np.bincount(which, seconds)
        for power_W, level_busy_s, level_s in zip(whole_W, busy_s, total_s, strict=True):
            levels.add(float(power_W), float(level_busy_s / level_s), float(level_s))
        return DeviceProfile(levels, recorded.sensors if recorded else SensorTraits())

    @property
    def waiting_s(self) -> float | None:
        """The time in which the GPU read as busy but drew about its idle power."""
        if np.isnan(self["power_W"]).all() or np.isnan(self["utilization_percent"]).all():
            return None
        if self.device["shared"]:  # Its power is also another's.
            return None
        return self.profile.power.waiting_s(self.device.get("default_power_limit_W"))

    @property
    def waiting_shares(self) -> Array:
        """The waiting, spread over the busy rows by how far each one's mean power is below the working power."""
        waiting_s, levels, busy = self.waiting_s or 0.0, self.profile.power, self["utilization_percent"] / 100
        waiting_W = levels.mean_W_of_lowest(waiting_s) or 0.0
        lack = np.nan_to_num((levels.working_W - self["power_W"]) / max(levels.working_W - waiting_W, 1))
        shares = np.clip(lack - np.nan_to_num(1 - busy), 0, 1) * (busy >= MIN_BUSY_SHARE / 2)
        weights = shares**4  # A row that is only a little below may just have had lighter kernels.
        return np.asarray(np.minimum(shares, weights * waiting_s / max(float(weights @ self["duration_s"]), 1e-9)))

    def waiting_between(self, start_s: float, end_s: float) -> float | None:
        """All its waiting, less what the rows place outside that span."""
        if not (waiting_s := self.waiting_s):
            return waiting_s
        row_starts_s = self["elapsed_s"] - self["duration_s"]
        inside_s = np.maximum(np.minimum(self["elapsed_s"], end_s) - np.maximum(row_starts_s, start_s), 0)
        outside_s = float(self.waiting_shares @ (self["duration_s"] - inside_s))
        return min(max(waiting_s - outside_s, 0.0), end_s - start_s)

    @property
    def skipped_s(self) -> float:
        """How much of the call's start the warm-up leaves out of the mean utilisation."""
        # Not the stream's `min_after_warmup_s`, which only keeps an older recording's points as they were delivered.
        return skipped_s(self.stream.start.settings.warmup_time, self.duration_s)

    @property
    def logged(self) -> Array:
        """Selects the rows that the warm-up does not leave out."""
        return np.asarray(self["elapsed_s"] > self.skipped_s + EPSILON_S)

    def integral(self, column: str, rows: Array | None = None) -> tuple[float, float]:
        """The column summed over time, and the seconds for which it is known."""
        is_known = ~np.isnan(self[column]) if rows is None else rows & ~np.isnan(self[column])
        seconds = self["duration_s"][is_known].astype(float)
        return float((self[column][is_known] * seconds).sum()), float(seconds.sum())

    def added_after(self, column: str, elapsed_s: float) -> float | None:
        """What a cumulative column gained after `elapsed_s`."""
        is_known = ~np.isnan(self[column])
        if not is_known.any():
            return None
        times, values = self["elapsed_s"][is_known], self[column][is_known]
        return float(values[-1] - (np.interp(elapsed_s, np.r_[0, times], np.r_[0, values]) if elapsed_s > 0 else 0))


@dataclass(frozen=True, eq=False)
class Call:
    """One rank's measured call: a trace of its host, and one of each GPU."""

    stream: Stream
    host: Trace
    gpus: list[Trace]

    @property
    def rank(self) -> int:
        return self.stream.global_rank

    @property
    def duration_s(self) -> float:
        return self.host.duration_s

    @property
    def is_complete(self) -> bool:
        """Whether it saw its end, its samples reach that far, and nothing of it is damaged."""
        has_last_row = bool((self.host["flags"][-1:] & int(Flag.FINAL)).any())
        return has_last_row and self.stream.outcome in ("returned", "raised") and not self.stream.damaged_files


def recorded_devices(stream: Stream, rows: Array) -> dict[int, Event]:
    """The devices in `rows` by number, less a first guess that turned out not to be the trainer's."""
    latest = {event["number"]: event for event in stream.events("device", "device_dropped")}
    devices = {}
    for number in sorted(set(np.unique(rows["device"]).tolist()) - {NO_DEVICE}):
        if number not in latest:  # The event file was cut off.
            uuid = f"unidentified-{stream.start.host}-{stream.global_rank}-{number}"
            devices[number] = {"number": number, "uuid": uuid, "name": "GPU", "sensor_uuid": None, "shared": None}
        elif latest[number]["event"] == "device":
            devices[number] = latest[number]
    return devices


def load_call(stream: Stream, rows: Array | None = None) -> Call:
    """A column with no readings takes no room, which lets a week of samples fit in memory."""
    rows, _ = stream.rows() if rows is None else rows, stream.profile  # Reading them finds any damage.

    def columns(names: Iterable[str], selected: Array) -> dict[str, Array]:
        own = ((name, rows[name][selected]) for name in names)
        return {
            name: np.broadcast_to(ABSENT, each.shape) if each.size and np.isnan(each).all() else each
            for name, each in own
        }

    host = Trace(stream, columns(_HOST_COLUMNS, (rows["flags"] & int(Flag.LAST_DEVICE)) != 0), {})
    gpus = [
        _with_idle_start(Trace(stream, columns(_DEVICE_COLUMNS, rows["device"] == number), device), host)
        for number, device in recorded_devices(stream, rows).items()
    ]
    return Call(stream, host, gpus)


def _with_idle_start(gpu: Trace, host: Trace) -> Trace:
    """A GPU that the job took up late has no earlier rows. It gets idle ones, as far as it was seen idle."""
    until_s = min(gpu.device.get("idle_until_s", 0.0), float(gpu["elapsed_s"][0] - gpu["duration_s"][0]))
    starts_s = host["elapsed_s"] - host["duration_s"]
    is_earlier = starts_s < until_s - _SAME_INSTANT_S
    if not is_earlier.any():
        return gpu
    ends_s = np.minimum(host["elapsed_s"][is_earlier], until_s)
    known = {
        "elapsed_s": ends_s,
        "duration_s": ends_s - starts_s[is_earlier],
        "flags": host["flags"][is_earlier] & int(Flag.WARMUP),
        **dict.fromkeys(("utilization_percent", "covered_s", "integrated_s"), np.zeros(len(ends_s))),
    }
    unknown = np.full(len(ends_s), ABSENT)
    columns = {
        name: np.r_[known.get(name, unknown), column].astype(column.dtype) for name, column in gpu.columns.items()
    }
    return Trace(gpu.stream, columns, gpu.device)


def without_overlap(traces: Iterable[Trace]) -> Iterator[tuple[Trace, float]]:
    """Traces of one thing, each with the elapsed time from which no earlier one has seen it."""
    seen_until = -np.inf
    for trace in sorted(traces, key=lambda trace: trace.start):
        if trace.start + trace.duration_s > seen_until:
            yield trace, max(seen_until - trace.start, 0.0)
            seen_until = trace.start + trace.duration_s


def span_s(traces: Iterable[Trace]) -> float:
    """The time during which at least one of them ran."""
    return sum(trace.duration_s - from_s for trace, from_s in without_overlap(traces))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
