"""The histories of GPUs whose updates come seldom and late, each with the time at which it was taken."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from itwin_profile.backends.base import EXPORTER_PERIOD_S, Reading, Status
from itwin_profile.backends.dcgm.reader import ExporterUpdate
from itwin_profile.common.units import format_duration
from itwin_profile.loggers.entries import Tags
from itwin_profile.recording.cuts import Cut
from itwin_profile.recording.metrics import status_columns
from itwin_profile.recording.samples import Flag, Row, or_absent, or_none
from itwin_profile.sampler.devices.energy import EnergyMeter, EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.event_log import EventLog

_USUAL_PAUSES = 3  # A silence of this many periods is a gap.
_MAX_BRIDGE_S = 600.0  # In a longer silence the GPU may well have been another pod's.
# A phase's ends are known only to the last update before them. Phases need 2.5 times this many updates.
_UPDATES_PER_PHASE_STEP = 8


class UpdateInterval(NamedTuple):
    """What a GPU did between two updates."""

    since: float  # -inf for a first update, with nothing before it
    at: float
    energy_J: float
    covered_s: float
    integrated_s: float
    reading: Reading
    status: Status


def usual_period_s(times: Sequence[float]) -> float:
    """The mean time between updates, gaps aside. Scrapes every 20 s show a period of 30 s as 20, 40, 20, 40."""
    pauses = [later - earlier for earlier, later in pairwise(times)] or [EXPORTER_PERIOD_S]
    longest_s = 2.5 * median(pauses)
    return fmean(pause for pause in pauses if pause <= longest_s)


class DCGMHistory(DeviceHistory):
    """One GPU's updates, which wait here until a row takes them.

    `delay_s` is how much longer than the source we take to see one.
    The base's utilisation track stays empty, so that no line of code is blamed for half a minute's mean.
    """

    def __init__(
        self,
        number: int,
        on_incident: Callable[[str, str], None],
        delay_s: float = 0.0,
        resume: EnergyTotals | None = None,
    ) -> None:
        super().__init__(number, on_incident)
        self.energy = EnergyMeter(on_incident, resume=resume, max_pause_s=math.inf)
        self._latest, self._is_resumed, self._delay_s = resume, resume is not None, delay_s
        self._covered = (math.inf, 0.0)  # from when to when the rows have energy
        self.period_s = EXPORTER_PERIOD_S
        self.resolution_s = _UPDATES_PER_PHASE_STEP * self.period_s
        self.read_at = resume.at if resume else -math.inf
        self._times: deque[float] = deque(maxlen=21)
        self._waiting: deque[UpdateInterval] = deque()
        self._first_seen_at = math.inf
        self._timely = Cut()

    @property
    def knows_period(self) -> bool:
        return len(self._times) > 1

    @property
    def longest_pause_s(self) -> float:
        return _USUAL_PAUSES * self.period_s + self._delay_s

    def add_update(self, at: float, reading: Reading, status: Status, now: float) -> None:
        with self.lock:
            if at < self.read_at + 0.005:  # Seen before, perhaps by the sampler that this one replaces.
                return
            since, is_gap = self.read_at, at - self.read_at > self.longest_pause_s
            if at - since > max(_MAX_BRIDGE_S, self.longest_pause_s):
                since, self.energy = -math.inf, EnergyMeter(self.on_incident, max_pause_s=math.inf)
            elif is_gap:
                # The counter may bridge a gap. Power and utilisation say nothing of it.
                self.energy.add(at - 0.001, None, None)
                reading = replace(reading, utilization_percent=None)
            before = self.energy.totals_at(at) or EnergyTotals(at)
            self.energy.add(at, reading.energy_J, reading.power_W)
            after = self.energy.totals_at(at) or before
            self.energy.forget_before(at)
            added_J, covered_s = after.energy_J - before.energy_J, after.covered_s - before.covered_s
            integrated_s = after.integrated_s - before.integrated_s
            self._waiting.append(UpdateInterval(since, at, added_J, covered_s, integrated_s, reading, status))
            if not is_gap and now - at <= self.longest_pause_s:
                self._timely = Cut(
                    energy_J=self._timely.energy_J + added_J,
                    energy_covered_s=self._timely.energy_covered_s + covered_s,
                    integrated_s=self._timely.integrated_s + integrated_s,
                )
            self._times.append(at)
            self.period_s = usual_period_s(self._times)
            self.resolution_s = _UPDATES_PER_PHASE_STEP * self.period_s
            self.read_at, self._first_seen_at = at, min(self._first_seen_at, now)

    def is_awaited(self, end: float) -> bool:
        """Whether an update is due that a row ending at `end` would lack."""
        with self.lock:
            has_update = bool(self._waiting) and self._waiting[0].at <= end + 1e-6
            return not has_update and end - self.read_at <= self.longest_pause_s

    def fill(self, row: Row, origin: float, holds_back: bool = False) -> Row:
        """An update goes into the first row after it arrives, with its age. The rows between hold no readings."""
        end = origin + row.elapsed_s
        with self.lock:
            count = 0 if holds_back else sum(update.at <= end + 1e-6 for update in self._waiting)
            updates = [self._waiting.popleft() for _ in range(count)]
        if updates:
            self._latest = EnergyTotals(updates[-1].at, counter_J=updates[-1].reading.energy_J)
        # An interval that began before the call cannot be divided between the two.
        inside = [update for update in updates if update.since >= origin]
        columns = status_columns([update.status for update in inside])
        if percents := [percent for update in inside if (percent := update.reading.utilization_percent) is not None]:
            columns.update(utilization_percent=min(fmean(percents), 100.0))
        if metered := [update for update in inside if update.covered_s > 1e-6]:
            added_J, covered_s = sum(update.energy_J for update in metered), sum(update.covered_s for update in metered)
            self._covered = (min(self._covered[0], metered[0].since), metered[-1].at)
            columns.update(energy_J=(or_none(row.energy_J) or 0.0) + added_J, power_W=added_J / covered_s)
            columns.update(covered_s=covered_s, integrated_s=sum(update.integrated_s for update in metered))
        if self._latest:
            columns.update(counter_J=or_absent(self._latest.counter_J), age_s=max(end - self._latest.at, 0))
        row = row._replace(**columns)
        if row.flags & Flag.FINAL:
            self._report_span(origin, end, has_energy=not math.isnan(row.energy_J))
        return row

    def _report_span(self, origin: float, end: float, has_energy: bool) -> None:
        first, last = self._covered
        if not has_energy:
            self.on_incident("span", "there is no energy: it takes two of the exporter's updates inside the call")
        elif 0 < last - first < end - origin - 0.01:
            since = "the first update" if self._is_resumed else f"{format_duration(first - origin)} after the start"
            until = f"{format_duration(end - last)} before the end"
            self.on_incident("span", f"the energy covers the span from {since} to {until}")

    def settled_until(self, now: float) -> float:
        """Nobody waits for an update that may be half a minute away."""
        return now

    def remembers(self, at: float) -> bool:
        """It keeps its latest totals alone."""
        return False

    def cut(self, at: float) -> Cut:
        """For phases: energy alone, and none that came too late to tell which phase it belongs to."""
        cut = self._timely if at >= self._first_seen_at else Cut()
        return cut._replace(shortest_energy_s=self.shortest_span_s)


class DCGMHistories:
    """Numbers the GPUs as they turn up, and records what they are. `resume` holds a dead sampler's, by UUID."""

    def __init__(
        self,
        event_log: EventLog,
        delay_s: float = 0.0,
        resume: dict[str, tuple[int, EnergyTotals | None]] | None = None,
    ) -> None:
        self._event_log, self._delay_s = event_log, delay_s
        self._numbers = {uuid: number for uuid, (number, _) in (resume or {}).items()}
        self._histories = {
            uuid: self._new_history(number, totals) for uuid, (number, totals) in (resume or {}).items() if totals
        }
        self._recorded_pause_s: dict[str, float] = {}
        self._recorded_sharing: dict[str, str | None] = {}
        self._problems: dict[str, set[str]] = {}

    @property
    def histories(self) -> list[DeviceHistory]:
        return sorted(self._histories.values(), key=lambda history: history.number)

    @property
    def uuids(self) -> set[str]:
        return set(self._histories)

    @property
    def known_period_s(self) -> float:
        """The shortest time between any GPU's updates, and 0 until two of them have been seen."""
        return min((history.period_s for history in self._histories.values() if history.knows_period), default=0.0)

    def add(self, samples: list[ExporterUpdate], clock_offset_s: float, now: float) -> None:
        """`clock_offset_s` is Unix time less the clock on which `now` and the rows are."""
        latest = {sample.place.uuid: sample for sample in samples}
        for uuid in sorted(latest.keys() - self._histories.keys(), key=lambda uuid: latest[uuid].place):
            self._histories[uuid] = self._new_history(self._numbers.setdefault(uuid, len(self._numbers)))
        for sample in samples:
            history = self._histories[sample.place.uuid]
            history.add_update(sample.unix_time - clock_offset_s, sample.reading, sample.status, now)
        for uuid, sample in latest.items():
            self._describe(self._histories[uuid], sample)

    def drop(self, uuid: str) -> None:
        self._recorded_pause_s.pop(uuid, None)
        self._event_log.dropped(self._histories.pop(uuid).number)

    def silent(self, now: float) -> list[DCGMHistory]:
        return [history for history in self._histories.values() if now - history.read_at > history.longest_pause_s]

    def _new_history(self, number: int, resume: EnergyTotals | None = None) -> DCGMHistory:
        def on_incident(kind: str, message: str) -> None:
            self._event_log.incident(kind, message, number, warn=kind == "counter_stuck")

        return DCGMHistory(number, on_incident, self._delay_s, resume)

    def _describe(self, history: DCGMHistory, sample: ExporterUpdate) -> None:
        place, device = sample.place, sample.device()
        has_new_pace = not 0.7 < self._recorded_pause_s.get(place.uuid, 0.0) / history.longest_pause_s < 1.3
        if has_new_pace or device.shared != self._recorded_sharing.get(place.uuid):
            self._recorded_sharing[place.uuid] = device.shared
            pause_s = self._recorded_pause_s[place.uuid] = round(history.longest_pause_s, 3)
            facts = {name: value for name, value in asdict(device).items() if name != "handle"}
            facts.update(pod=place.pod, namespace=place.namespace, node=place.node, longest_pause_s=pause_s)
            self._event_log.device(history.number, facts, is_confirmed=True)
            self._event_log.log(Tags({"gpu_update_period_s": f"{history.period_s:.3g}"}))
        known = self._problems.get(place.uuid, set())
        if news := {sensor: reason for sensor, reason in sample.reading.problems.items() if sensor not in known}:
            self._event_log.problems(history.number, device, news)
        self._problems[place.uuid] = set(sample.reading.problems)
