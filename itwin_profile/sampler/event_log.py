"""Records what happens beside the samples, and tells the user the little that they must know at once."""

import os
import socket
import threading
import time
from collections import Counter
from typing import Any

from itwin_profile.backends.base import Device, GPUBackend
from itwin_profile.common.log import Warn, suppress_and_log
from itwin_profile.common.redaction import redact
from itwin_profile.loggers.entries import SIMULATED_TAG, Entry, Params, Tags, log_event
from itwin_profile.recording.events import Event, Start
from itwin_profile.recording.writer import StreamWriter
from itwin_profile.settings import DEMO_BACKEND

_MAX_INCIDENTS_OF_A_KIND = 100
_MAX_NEIGHBOURS = 200
_MINOR_SENSORS = {"temperature", "clock", "throttling"}  # Many GPUs lack them, so they earn no warning.
_SLURM_TAGS = {
    "slurm_job_id": "SLURM_JOB_ID",
    "slurm_array_job_id": "SLURM_ARRAY_JOB_ID",
    "slurm_array_task_id": "SLURM_ARRAY_TASK_ID",
}


class EventLog:
    """Writes a stream's events, from any thread. What happens before the call begins is held back until `begin`."""

    def __init__(self, writer: StreamWriter, warn: Warn) -> None:
        self._writer = writer
        self.warn = warn
        self._lock = threading.RLock()
        self._held: list[tuple[str, dict[str, Any]]] | None = []
        self._origin: float | None = None
        self._incidents: Counter[str] = Counter()
        self._devices: dict[int, dict[str, Any]] = {}
        self._neighbours: set[tuple[int, int, bool]] = set()
        self._unused: dict[str, bool] = {}

    def begin(self, start: Start, origin: float) -> None:
        with self._lock:
            is_new = not self._writer.events.size
            self._writer.start(start)
            held, self._held, self._origin = self._held or [], None, origin
            if is_new:
                self._introduce(start)
            for event, content in held:
                self.event(event, **content)

    def event(self, event: str, **content: Any) -> None:
        with self._lock:
            if self._held is None:
                self._writer.event(event, **content)
            else:
                self._held.append((event, content))

    def events(self, *events: Event) -> None:
        """Record several events at once, after the call has begun."""
        with self._lock:
            self._writer.events_at_once(events)

    def log(self, entry: Entry) -> None:
        self.event(**log_event(entry))

    def incident(self, kind: str, message: str, device: int | None = None, warn: bool = False, **details: Any) -> None:
        self._incidents[kind] += 1
        if self._incidents[kind] <= _MAX_INCIDENTS_OF_A_KIND:
            elapsed_s = round(time.monotonic() - self._origin, 3) if self._origin else 0.0
            self.event("incident", kind=kind, message=redact(message), device=device, elapsed_s=elapsed_s, **details)
        if warn:
            self.warn(message)

    def no_gpu(self, reason: str) -> None:
        self.incident("no_gpu", f"no GPU found ({reason}); logging host metrics only", warn=True)

    def backend(self, backend: GPUBackend) -> None:
        driver = None
        with suppress_and_log("the driver does not tell its version"):
            driver = backend.driver_version()
        self.event("backend", name=backend.man_type, driver=driver, simulated=backend.simulated)
        self.log(Tags({"gpu_backend": backend.man_type, **({"gpu_driver": driver} if driver else {})}))
        if backend.simulated:
            self.log(Tags({SIMULATED_TAG: "true"}, on_job_too=True))
            self.warn(
                "the GPU is SIMULATED: it is busy whenever the model computes, and its power is made up"
                if backend.man_type == DEMO_BACKEND
                else "the GPU readings are SIMULATED: they are made up, and say nothing about this job"
            )

    def device(self, number: int, facts: dict[str, Any], is_confirmed: bool, idle_until: float | None = None) -> None:
        """`idle_until` is for a GPU that was chosen late, and so has no rows for the call's start."""
        late = {"idle_until_s": round(max(idle_until - self._origin, 0.0), 3)} if idle_until and self._origin else {}
        self.event("device", number=number, confirmed=is_confirmed, **facts, **late)
        if self._devices.get(number) != facts:
            self._devices[number] = facts
            devices = [self._devices[device] for device in sorted(self._devices)]
            tags = {
                f"gpu_{key}": ", ".join(filter(None, (device[key] for device in devices)))
                for key in ("name", "uuid", "shared")
            }
            self.log(Tags({key: value for key, value in tags.items() if value}))

    def device_facts(self, number: int) -> dict[str, Any]:
        return self._devices.get(number, {})

    def dropped(self, number: int) -> None:
        self._devices.pop(number, None)
        self.event("device_dropped", number=number)

    def problems(self, number: int, device: Device, problems: dict[str, str]) -> None:
        """One line for all that a GPU stops telling at once."""
        reasons = "; ".join(dict.fromkeys(problems.values()))
        message = f"GPU {device.index} gives no {', '.join(problems)} ({reasons})"
        self.incident("sensor", message, number, warn=not problems.keys() <= _MINOR_SENSORS, sensors=list(problems))

    def neighbours(self, number: int, pids: list[int], is_other_job: bool = False) -> None:
        news = [pid for pid in pids if (number, pid, is_other_job) not in self._neighbours]
        if news and len(self._neighbours) < _MAX_NEIGHBOURS:
            self._neighbours.update((number, pid, is_other_job) for pid in news)
            self.event("neighbours", device=number, pids=news, is_other_job=is_other_job)
            if is_other_job:
                self.log(Tags({"gpu_shared": "another job ran on it at the same time"}, on_job_too=True))

    def unused(self, device: Device, power_W: float | None, is_idle: bool) -> None:
        """A visible GPU that this rank does not use: idle when first seen, and perhaps ruled out later."""
        if self._unused.get(device.uuid) != is_idle:
            self._unused[device.uuid] = is_idle
            self.event("visible", uuid=device.uuid, name=device.name, idle=is_idle, power_W=power_W)

    def _introduce(self, start: Start) -> None:
        params = {
            "probing_interval": f"{start.settings.logged_interval_s:g}",  # itwinai compares it as text: 1, not 1.0
            "strategy": start.strategy,
            "global_rank": str(start.rank.global_rank),
            "global_world_size": str(start.rank.world_size),
        }
        slurm = {tag: os.environ[name] for tag, name in _SLURM_TAGS.items() if name in os.environ}
        self.log(Params(params))
        self.log(Tags({"host": socket.gethostname(), **slurm}))
