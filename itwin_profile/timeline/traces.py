"""`Trace`: what one stream has recorded of one GPU, or of its host, and the usage in any span of that."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from itwin_profile.common.arithmetic import total
from itwin_profile.recording.cuts import RecordedCuts
from itwin_profile.recording.events import Event
from itwin_profile.recording.metrics import METRICS
from itwin_profile.recording.profile import DeviceProfile
from itwin_profile.recording.reader import Stream
from itwin_profile.recording.samples import ABSENT, NO_DEVICE, Flag
from itwin_profile.recording.warmup import EPSILON_S, skipped_s
from itwin_profile.timeline.usage import MIN_COVERAGE, Usage, between, within_resolution
from itwin_profile.timeline.waiting import power_profile, waiting_shares

Array = NDArray[Any]

_SAME_INSTANT_S = 1e-3  # A row's duration has only single precision.
_MAX_BRIDGED_ROWS = 1000  # how far after a span we look for the reading that ends a gap
_SHARED_COLUMNS = ("elapsed_s", "duration_s", "flags")
_GPU_METRICS = [metric.column for metric in METRICS if metric.over_gpus]
_HOST_METRICS = [metric.column for metric in METRICS if not metric.over_gpus]


class PeerWaiting(NamedTuple):
    """How long a GPU waited in a span, by a comparison with the other ranks' GPUs."""

    start_s: float
    end_s: float
    seconds: float
    is_by_step_sizes: bool


@dataclass(frozen=True, eq=False)
class Trace:
    """Columns of `recording.samples.Row`, and the cuts. Times count from the start of the call."""

    stream: Stream
    columns: dict[str, Array]
    device: Event  # the recording's `device` event; empty for the host
    cuts: RecordedCuts = field(default_factory=RecordedCuts)
    counter_ends_J: tuple[float, float] | None = None  # the GPU's energy counter at the call's start and end
    peer_waiting: PeerWaiting | None = None

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    @property
    def start(self) -> float:
        """In Unix time."""
        return self.stream.start.unix_time

    @property
    def duration_s(self) -> float:
        return float(self["elapsed_s"][-1]) if len(self["elapsed_s"]) else 0.0

    @property
    def uuid(self) -> str:
        return str(self.device["uuid"])

    @property
    def sensor_uuid(self) -> str:
        """That of the GPU whose power sensor gives this one's energy, which is mostly its own."""
        return str(self.device["sensor_uuid"] or self.uuid)

    @cached_property
    def has_energy(self) -> bool:
        return bool(self.device) and bool(self["covered_s"].any())

    @cached_property
    def has_gaps(self) -> bool:
        """Whether the GPU's energy is missing for a good part of the call."""
        return bool(self.device) and float(self["covered_s"].sum()) < MIN_COVERAGE * self.duration_s

    @cached_property
    def max_power_W(self) -> float:
        """The most that the GPU was seen to draw."""
        return max([float(np.fmax.reduce(self["power_W"], initial=0.0)), *self.profile.power.busy_s_by_W])

    @cached_property
    def reading_s(self) -> Array:
        """The time that each row's readings stand for. A slow source's stand for all the time since its last."""
        if "longest_pause_s" in self.device:
            return np.maximum(self["duration_s"], self["covered_s"])
        return self["duration_s"]

    @cached_property
    def profile(self) -> DeviceProfile:
        return power_profile(self.stream.profile, self.device["number"], self.columns, self.reading_s)

    @cached_property
    def waiting_s(self) -> float | None:
        """The time in which the GPU read as busy but only spun. None where that cannot be told."""
        return total([self._low_power_s, self._further_waiting_s or None])

    @cached_property
    def waiting_shares(self) -> Array:
        """The share of each row in which the GPU waited."""
        if not self._further_waiting_s or self.peer_waiting is None:
            return self._low_power_shares
        start_s, end_s, *_ = self.peer_waiting
        inside = _shares_inside(self["elapsed_s"], self["duration_s"], start_s, end_s)
        return np.asarray(np.minimum(self._low_power_shares + inside * self._further_waiting_s / (end_s - start_s), 1))

    @cached_property
    def _low_power_s(self) -> float | None:
        """The time in which it read as busy but drew about its idle power."""
        if np.isnan(self["power_W"]).all() or np.isnan(self["utilization_percent"]).all():
            return None
        if self.device["shared"]:  # Its power is also another's.
            return None
        return self.profile.power.waiting_s(self.device.get("default_power_limit_W"))

    @cached_property
    def _low_power_shares(self) -> Array:
        return waiting_shares(self._low_power_s or 0.0, self.profile.power, self.columns)

    @cached_property
    def _further_waiting_s(self) -> float:
        """What the comparison with its peers adds."""
        if self.peer_waiting is None:
            return 0.0
        start_s, end_s, seconds, _ = self.peer_waiting
        return max(seconds - replace(self, peer_waiting=None)._waiting_between(start_s, end_s), 0.0)

    @property
    def skipped_s(self) -> float:
        """How much of the call's start the warm-up leaves out of the loggers' curves."""
        # Not the stream's `min_after_warmup_s`, which only keeps an older recording's points as they were delivered.
        return skipped_s(self.stream.start.settings.warmup_time, self.duration_s)

    @property
    def logged(self) -> Array:
        """Selects the rows that the warm-up does not leave out."""
        return np.asarray(self["elapsed_s"] > self.skipped_s + EPSILON_S)

    def usage(self, start_s: float, end_s: float) -> Usage:
        """From the two cuts, where the span has them. Else from the rows, with the error that this brings."""
        if (start_s, end_s) not in self._usages:  # Several figures ask for the same long spans.
            self._usages[start_s, end_s] = self._usage(start_s, end_s)
        return self._usages[start_s, end_s]

    @cached_property
    def _usages(self) -> dict[tuple[float, float], Usage]:
        return {}

    def _usage(self, start_s: float, end_s: float) -> Usage:
        if cuts := self.cuts.pairs(start_s, end_s).get(self.device["number"]):
            usage = between(*cuts, end_s - start_s)
        else:
            usage = self._usage_of_rows(start_s, end_s)
        return usage._replace(waiting_s=min(self._waiting_between(start_s, end_s), usage.busy_s))

    def integral(self, column: str, rows: Array | None = None) -> tuple[float, float]:
        """The column summed over time, and the seconds for which it is known."""
        is_known = ~np.isnan(self[column]) if rows is None else rows & ~np.isnan(self[column])
        seconds = self["duration_s"][is_known].astype(float)
        return float((self[column][is_known] * seconds).sum()), float(seconds.sum())

    def gain(self, column: str, start_s: float, end_s: float) -> float | None:
        """What a cumulative column of the host gained in a span."""
        is_known = ~np.isnan(self[column])
        if not is_known.any():
            return None
        times_s, values = np.r_[0, self["elapsed_s"][is_known]], np.r_[0, self[column][is_known]]
        before, after = np.interp([start_s, end_s], times_s, values)
        return float(after - before)

    def _rows_near(self, start_s: float, end_s: float) -> slice:
        """Those that overlap a span, and those after it whose readings may reach back into it."""
        first, last = np.searchsorted(self["elapsed_s"], [start_s, end_s])
        is_read = self["covered_s"][last : last + _MAX_BRIDGED_ROWS] > 0
        return slice(first, last + (int(is_read.argmax()) if is_read.any() else 0) + 1)

    def _usage_of_rows(self, start_s: float, end_s: float) -> Usage:
        rows = self._rows_near(start_s, end_s)
        ends_s, covered_s = self["elapsed_s"][rows], self["covered_s"][rows].astype(float)
        percents, reading_s = self["utilization_percent"][rows], self.reading_s[rows].astype(float)
        seen_s = np.where(np.isnan(percents), 0.0, reading_s * _shares_inside(ends_s, reading_s, start_s, end_s))

        # After a gap, a row's energy is that of the whole gap.
        spread_s = np.maximum(covered_s, self["duration_s"][rows])
        shares = _shares_inside(ends_s, spread_s, start_s, end_s)
        before_J = self["energy_J"][rows.start - 1] if rows.start else 0.0
        totals_J = np.fmax.accumulate(np.r_[np.nan_to_num(before_J), self["energy_J"][rows]])
        added_J = np.diff(totals_J)
        divided = np.flatnonzero((shares > 0) & (shares < 1) & (covered_s > 0))
        usage = Usage(
            gpu_s=end_s - start_s,
            busy_s=float((np.nan_to_num(percents) * seen_s).sum()) / 100,
            busy_covered_s=float(seen_s.sum()),
            sensor_s=end_s - start_s,
            energy_J=max(float(totals_J[-1] - totals_J[0] - added_J @ (1 - shares)), 0.0),
            energy_covered_s=float((covered_s * shares).sum()),
            integrated_s=float((self["integrated_s"][rows] * shares).sum()),
            error_J=sum(self._division_error_J(added_J[row], spread_s[row], shares[row]) for row in divided),
        )
        if not len(divided):
            return usage
        shortest_s = self.stream.profile.get("shortest_span_s", 0.0)
        return within_resolution(usage, shortest_s, shortest_s)

    def _division_error_J(self, energy_J: float, seconds: float, share: float) -> float:
        """How far a part of a row can be from its share of the row's energy, given the GPU's range of power."""
        mean_W = energy_J / seconds
        above_W = max(self.max_power_W - mean_W, 0.0)
        below_W = max(mean_W - (self.profile.power.lowest_W or 0.0), 0.0)
        inside_s, outside_s = share * seconds, (1 - share) * seconds
        # The row's energy is known, so whatever one part has above the mean, the other has below it.
        most_more_J = min(inside_s * above_W, outside_s * below_W)
        most_less_J = min(inside_s * below_W, outside_s * above_W)
        return float(max(most_more_J, most_less_J))

    def _waiting_between(self, start_s: float, end_s: float) -> float:
        """The rows place most of the waiting. The rest, too short for any row to show, is spread evenly."""
        if not self.waiting_s:
            return 0.0
        rows = self._rows_near(start_s, end_s)
        lengths_s = self["duration_s"][rows]
        inside_s = lengths_s * _shares_inside(self["elapsed_s"][rows], lengths_s, start_s, end_s)
        unplaced_s = self._unplaced_waiting_s * (end_s - start_s) / self.duration_s
        return float(self.waiting_shares[rows] @ inside_s) + unplaced_s

    @cached_property
    def _unplaced_waiting_s(self) -> float:
        return max((self.waiting_s or 0.0) - float(self.waiting_shares @ self["duration_s"]), 0.0)


def _shares_inside(ends_s: Array, lengths_s: Array, start_s: float, end_s: float) -> Array:
    """The share of each row that lies in a span. No row begins before the call."""
    starts_s = np.maximum(ends_s - lengths_s, 0.0)
    before_s = np.where(start_s - starts_s > _SAME_INSTANT_S, start_s - starts_s, 0.0)
    after_s = np.where(ends_s - end_s > EPSILON_S, ends_s - end_s, 0.0)
    shares = np.clip(1 - (before_s + after_s) / np.maximum(ends_s - starts_s, 1e-9), 0, 1)
    return np.where(ends_s > start_s + EPSILON_S, shares, 0.0)


def make_traces(stream: Stream, rows: Array) -> tuple[Trace, list[Trace]]:
    """The host's trace, and each GPU's."""
    cuts = RecordedCuts(stream.events("cut"))
    ends_interval = (rows["flags"] & int(Flag.LAST_DEVICE)) != 0
    host = Trace(stream, _columns(rows, ends_interval, [*_SHARED_COLUMNS, "phase", *_HOST_METRICS]), {})
    gpus = []
    for number, device in recorded_devices(stream, rows).items():
        names = [*_SHARED_COLUMNS, "covered_s", "integrated_s", *_GPU_METRICS]
        columns = _columns(rows, rows["device"] == number, names)
        lacks_energy = np.isnan(columns["energy_J"])
        if columns["covered_s"][lacks_energy].any():  # A missing energy is not 0 J.
            columns["covered_s"] = np.where(lacks_energy, 0, columns["covered_s"])
        gpus.append(_with_idle_start(Trace(stream, columns, device, cuts, _counter_ends_J(rows, number)), host))
    return host, gpus


def _counter_ends_J(rows: Array, number: int) -> tuple[float, float] | None:
    """None unless the call's energy is just what the counter gained."""
    own = np.flatnonzero((rows["device"] == number) & ~np.isnan(rows["counter_J"]))
    if not len(own) or not rows["flags"][own[-1]] & int(Flag.FINAL):
        return None
    first, last = rows[own[0]], rows[own[-1]]
    start_J = float(first["counter_J"] - first["energy_J"])
    is_counted = math.isclose(last["counter_J"] - start_J, last["energy_J"], rel_tol=1e-3)
    return (start_J, float(last["counter_J"])) if is_counted else None


def _columns(rows: Array, is_selected: Array, names: Iterable[str]) -> dict[str, Array]:
    """A column with no readings takes no room, which lets a week of samples fit in memory."""
    selected = rows if is_selected.all() else rows[is_selected]
    columns = {}
    for name in names:
        column = np.ascontiguousarray(selected[name])
        is_absent = column.size and math.isnan(column[0]) and np.isnan(column).all()
        columns[name] = np.broadcast_to(ABSENT, column.shape) if is_absent else column
    return columns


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
    return replace(gpu, columns=columns)
