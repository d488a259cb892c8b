"""The self-test's file of raw readings, for bug reports. It names no host, user, path or GPU UUID."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from itwin_profile import __version__
from itwin_profile.backends.base import Sensor
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.sensors import RawReading, SensorSchedule

_ORIGIN = 1000.0  # Times are counted from here, since a history takes 0 for never.


@dataclass
class RawReadings:
    """Every read of one GPU's sensors under a known load. Times are seconds from the start."""

    gpu_name: str
    backend: str
    driver: str | None
    default_power_limit_W: float | None
    version: str = __version__
    load: list[tuple[str, float, float]] = field(default_factory=list)  # "work" or "spin", its start and its end
    passes: list[list[tuple[str, float, float, float | None]]] = field(default_factory=list)  # as `RawReading`
    sample_buffers: dict[str, Any] = field(default_factory=dict)  # NVML's own, read once before the spin

    def add_pass(self, readings: list[RawReading], origin: float) -> None:
        if readings:
            self.passes.append(
                [
                    (sensor.value, round(at - origin, 5), round(seconds, 6), value)
                    for sensor, at, seconds, value in readings
                ]
            )

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), separators=(",", ":")) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "RawReadings":
        return from_known_keys(cls, json.loads(path.read_bytes()))

    def replay(self) -> "Replayed":
        """Feed the readings through the sampler's own logic."""
        incidents: list[str] = []
        history = DeviceHistory(0, lambda kind, message: incidents.append(message))
        schedule, at = SensorSchedule(history), _ORIGIN
        for one_pass in self.passes:
            readings = [RawReading(Sensor(name), _ORIGIN + at, seconds, value) for name, at, seconds, value in one_pass]
            schedule.observe(at := readings[0].at, readings)
            history.power.classify(history.utilization)
        schedule.close(at)
        return Replayed(history, incidents)


@dataclass(frozen=True)
class Replayed:
    """What the sampler makes of raw readings."""

    history: DeviceHistory
    incidents: list[str]

    def energy_J(self, start_s: float, end_s: float) -> float:
        return self.history.cut(_ORIGIN + end_s).energy_J - self.history.cut(_ORIGIN + start_s).energy_J

    def busy_share(self, start_s: float, end_s: float) -> float | None:
        return self.history.utilization.busy_share(_ORIGIN + start_s, _ORIGIN + end_s)
