"""Runs known patterns of load on a real GPU, and checks each thing that the sampler assumes of its sensors."""

import re
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from itwin_profile.analysis.results import Summary
from itwin_profile.backends.base import Device, GPUBackend
from itwin_profile.backends.nvidia import NvidiaBackend
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import TorchDevice, match_torch_device
from itwin_profile.cli.doctor.checks import Check
from itwin_profile.cli.doctor.raw_readings import RawReadings
from itwin_profile.common.units import format_duration, format_energy, format_number, format_percent
from itwin_profile.errors import ProfileError, import_extra
from itwin_profile.monitor import GPUMonitor
from itwin_profile.monitor.phases import phase
from itwin_profile.monitor.torch_devices import TorchDevices
from itwin_profile.recording.layout import new_id
from itwin_profile.recording.profile import SensorTraits
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.poller import DevicePoller
from itwin_profile.settings import Settings

_SENSORS = "Self-test: sensors"
_FIGURES = "Self-test: figures"
_BUSY_S = 2.3  # Each is over twice the longest window of a sensor.
_IDLE_S = 2.6
_SPIN_S = 3.5
_SHORT_STALL_S = 0.06
_HIDDEN_STALL_S = 0.05
_SHORT_WORK_S = 0.115
_SHORT_STEPS = 70
_MAX_SENSOR_DISAGREEMENT = 0.1
_COUNTS_ITS_CPU = re.compile(r"\bG[HB][23]00\b")  # A Grace module's counter includes its CPU (Zeus pull request 172).


class Load(Protocol):
    """Work for the GPU. Each method returns once the GPU is idle again, but for `launch`."""

    @property
    def device(self) -> TorchDevice: ...

    def launch(self, seconds: float) -> None:
        """Queue heavy kernels, and return at once."""

    def synchronize(self) -> None: ...

    def spin(self, seconds: float) -> None:
        """Run a kernel that does nothing, as a collective does while it waits."""


class TorchLoad:
    """Matrix products on torch's current GPU."""

    def __init__(self) -> None:
        self.torch = torch = import_extra("torch", "torch")
        if not torch.cuda.is_available():
            raise ProfileError("the self-test needs a GPU that torch can use, and torch sees none")
        self._matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
        self.device = TorchDevices().look()[0]
        self._product_s = 0.1
        for _ in range(3):  # The first round also loads the kernels.
            started_at = time.monotonic()
            products = self._launch_products(0.2)
            self.synchronize()
            self._product_s = (time.monotonic() - started_at) / products

    def launch(self, seconds: float) -> None:
        self._launch_products(seconds)

    def synchronize(self) -> None:
        self.torch.cuda.synchronize()

    def spin(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.torch.cuda._sleep(100_000_000)  # clock cycles
            self.synchronize()

    def _launch_products(self, seconds: float) -> int:
        products = max(round(seconds / self._product_s), 1)
        for _ in range(products):
            self._matrix @ self._matrix
        return products


# The idle causes are named after these.


def planted_stall() -> None:
    time.sleep(_IDLE_S)


def planted_short_stall() -> None:
    time.sleep(_SHORT_STALL_S)


def planted_hidden_stall() -> None:
    time.sleep(_HIDDEN_STALL_S)


def run_self_test(settings: Settings, load: Load, cycles: int = 3) -> Iterator[Check]:
    """First the sensors by themselves, then a whole measurement. Two readers at once would disturb each other."""
    backend = open_backend(settings)
    device = match_torch_device(load.device, backend.visible_devices(), backend.all_devices())
    if device is None:
        raise ProfileError(f"the driver does not list torch's GPU ({load.device.uuid})")
    raw = _record_sensors(backend, device, load, cycles)
    path = Path(settings.savedir, f"self-test-{new_id()}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    raw.write(path)
    yield from judge_sensors(raw)
    yield Check(_SENSORS, True, f"the raw readings, for a bug report, are in {path}")

    with GPUMonitor(**{**asdict(settings), "warmup_time": 0, "idle_causes": True}) as monitor:
        for _ in range(cycles):
            with phase("load"):
                load.launch(_BUSY_S)
                load.synchronize()
            with phase("stall"):
                planted_stall()
        for _ in range(_SHORT_STEPS):
            planted_short_stall()
            load.launch(_SHORT_WORK_S)
            planted_hidden_stall()
            load.synchronize()
    yield from _judge_figures(monitor.summary, device.uuid, cycles)
    yield Check(_FIGURES, True, f"the recording is in {monitor.job_folder}")


def _record_sensors(backend: GPUBackend, device: Device, load: Load, cycles: int) -> RawReadings:
    raw = RawReadings(device.name, backend.man_type, backend.driver_version(), device.default_power_limit_W)
    origin, history = time.monotonic(), DeviceHistory(0, lambda kind, message: None)
    poller = DevicePoller(
        backend, device, history, lambda problems: None, on_pass=lambda each: raw.add_pass(each, origin)
    )

    def run(kind: str, seconds: float, pause_s: float) -> None:
        start_s = time.monotonic() - origin
        (load.spin if kind == "spin" else load.launch)(seconds)
        load.synchronize()
        raw.load.append((kind, round(start_s, 4), round(time.monotonic() - origin, 4)))
        time.sleep(pause_s)

    try:
        for number in range(24):  # A sensor's updates show only while its value changes.
            run("work", 0.05 + 0.037 * (number % 7), 0.06 + 0.041 * (number % 5))
        for _ in range(cycles):
            run("work", _BUSY_S, _IDLE_S)
        if isinstance(backend, NvidiaBackend):
            raw.sample_buffers = backend.sample_buffers(device)
        run("spin", _SPIN_S, 1.2)
    finally:
        poller.stop()
    return raw


def judge_sensors(raw: RawReadings) -> Iterator[Check]:
    """From the raw readings alone, so that a reported file gives the same verdict anywhere."""
    replayed = raw.replay()
    traits, levels = replayed.history.traits, replayed.history.power.levels
    yield from _describe(traits)
    yield from (Check(_SENSORS, False, incident) for incident in replayed.incidents)
    if traits.counter_to_power is not None:
        agrees = abs(traits.counter_to_power - 1) <= _MAX_SENSOR_DISAGREEMENT
        text = f"the counter gives {traits.counter_to_power:.1%} of the integrated power"
        yield Check(_SENSORS, agrees or _disagreement(raw.gpu_name), text)

    end_s = raw.load[-1][2]
    seen, true_share = replayed.busy_share(0, end_s), sum(end - start for _, start, end in raw.load) / end_s
    text = f"utilisation was {format_percent(seen and 100 * seen)} under a load of {true_share:.0%}"
    yield Check(_SENSORS, None if seen is None else abs(seen - true_share) < 0.1, text)

    yield Check(
        _SENSORS, levels.idle_W is not None or None, f"idle power with a context: {format_number(levels.idle_W, 'W')}"
    )
    spin_s, waiting_s = raw.load[-1][2] - raw.load[-1][1], levels.waiting_s(raw.default_power_limit_W)
    text = f"found {format_duration(waiting_s)} of waiting in {format_duration(spin_s)} of a spinning kernel"
    is_found = 0.3 * spin_s < (waiting_s or 0) < 1.2 * spin_s
    yield Check(_SENSORS, is_found or (None if waiting_s is None or levels.idle_W is None else False), text)


def _disagreement(gpu_name: str) -> bool | None:
    """The verdict on a counter that differs from the power sensor."""
    return None if _COUNTS_ITS_CPU.search(gpu_name) else False


def _describe(traits: SensorTraits) -> Iterator[Check]:
    def learnt(value: float | None, what: str) -> Check:
        return Check(
            _SENSORS, value is not None or None, f"{what}: {'not found' if value is None else format_duration(value)}"
        )

    yield learnt(traits.power_period_s, "time between updates of power and energy")
    yield learnt(traits.power_window_s, "window of the power reading")
    yield learnt(traits.utilization_period_s, "time between updates of utilisation")
    yield learnt(traits.utilization_window_s, "window of utilisation")
    costs = ", ".join(f"{sensor} {1e3 * cost_s:.2f} ms" for sensor, cost_s in traits.read_cost_s.items())
    yield Check(_SENSORS, True, f"a read takes: {costs}")
    if traits.counter_read_period_s is None:
        yield Check(_SENSORS, None, "there is no energy counter, so power is integrated")
        return
    harm = {
        True: "frequent reads lower it",
        False: "frequent reads do not lower it",
        None: "frequent reads were not tried",
    }
    pace = f"the counter is read every {format_duration(traits.counter_read_period_s)}"
    yield Check(_SENSORS, True, f"{pace}; {harm[traits.reads_lower_counter]}")


def _judge_figures(summary: Summary, torch_uuid: str, cycles: int) -> Iterator[Check]:
    measured = [gpu.uuid for gpu in summary.gpus]
    yield Check(
        _FIGURES, measured == [torch_uuid], f"measured {', '.join(measured) or 'no GPU'}; torch uses {torch_uuid}"
    )
    for gpu in summary.gpus:
        text = f"{format_energy(gpu.energy_J)} ({gpu.energy_method}), covering {gpu.coverage:.0%} of the call"
        is_right = _disagreement(gpu.name) if gpu.sensors_disagree else gpu.coverage > 0.9
        yield Check(_FIGURES, None if gpu.energy_J is None else is_right, text)
    if summary.idle_s is None:
        yield Check(_FIGURES, None, "idle time cannot be checked, since this GPU gives no utilisation")
        return
    percents = {measured.name: measured.gpu_utilization_percent for measured in summary.phases}
    follows = (percents["load"] or 0) > (percents["stall"] or 0) + 30
    loaded, stalled = format_percent(percents["load"]), format_percent(percents["stall"])
    yield Check(_FIGURES, follows, f"utilisation was {loaded} under load and {stalled} in the stalls")
    planted_s = {
        planted_stall.__name__: cycles * _IDLE_S,
        planted_short_stall.__name__: _SHORT_STEPS * _SHORT_STALL_S,
        planted_hidden_stall.__name__: 0.0,
    }
    for name, true_s in planted_s.items():
        cause = next((cause for cause in summary.idle if cause.cause == name), None)
        found_s, low_s, high_s = (cause.seconds, cause.min_seconds or 0, cause.max_seconds or 0) if cause else (0, 0, 0)
        is_close, is_in_range = abs(found_s - true_s) <= max(0.3 * true_s, 0.7), low_s <= true_s <= high_s
        text = (
            f"found {found_s:.1f} s ({low_s:.1f} to {high_s:.1f}) of the {true_s:.1f} s of idleness planted in {name}"
        )
        yield Check(_FIGURES, is_close or (None if is_in_range else False), text)
    false = [finding.kind for finding in summary.findings if finding.kind in ("waiting", "straggler", "memory_growth")]
    yield Check(_FIGURES, not false, f"false findings: {', '.join(false) or 'none'}")
    yield from (Check(_FIGURES, None, finding.evidence) for finding in summary.findings if finding.kind == "throttled")
