"""The histories of one stream, fed with dcgm-exporter's updates."""

from dataclasses import asdict

from itwin_profile.backends.dcgm_feed import Sample
from itwin_profile.loggers.entries import Tags
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.diary import Diary
from itwin_profile.sampler.slow_gauge import SlowGauge


class DCGMPanel:
    """Numbers the GPUs as they turn up, and records what they are. `resume` holds a dead sampler's, by UUID."""

    def __init__(
        self, diary: Diary, delay_s: float = 0.0, resume: dict[str, tuple[int, EnergyTotals | None]] | None = None
    ) -> None:
        self._diary, self._delay_s = diary, delay_s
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

    def add(self, samples: list[Sample], clock_offset_s: float, now: float) -> None:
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
        self._diary.dropped(self._histories.pop(uuid).number)

    def silent(self, now: float) -> list[SlowGauge]:
        return [history for history in self._histories.values() if now - history.read_at > history.longest_pause_s]

    def _new_history(self, number: int, resume: EnergyTotals | None = None) -> SlowGauge:
        def on_incident(kind: str, message: str) -> None:
            self._diary.incident(kind, message, number, warn=kind == "counter_stuck")

        return SlowGauge(number, on_incident, self._delay_s, resume)

    def _describe(self, history: SlowGauge, sample: Sample) -> None:
        place, device = sample.place, sample.device()
        has_new_pace = not 0.7 < self._recorded_pause_s.get(place.uuid, 0.0) / history.longest_pause_s < 1.3
        if has_new_pace or device.shared != self._recorded_sharing.get(place.uuid):
            self._recorded_sharing[place.uuid] = device.shared
            pause_s = self._recorded_pause_s[place.uuid] = round(history.longest_pause_s, 3)
            facts = {name: value for name, value in asdict(device).items() if name != "handle"}
            facts.update(pod=place.pod, namespace=place.namespace, node=place.node, longest_pause_s=pause_s)
            self._diary.device(history.number, facts, is_confirmed=True)
            self._diary.log(Tags({"gpu_update_period_s": f"{history.period_s:.3g}"}))
        known = self._problems.get(place.uuid, set())
        if news := {sensor: reason for sensor, reason in sample.reading.problems.items() if sensor not in known}:
            self._diary.problems(history.number, device, news)
        self._problems[place.uuid] = set(sample.reading.problems)
