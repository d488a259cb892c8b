"""Keeps the facts about memory on disk, in case the process is killed, and warns of memory that will run out."""

import math
import shutil
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from itwin_profile.common import cgroups
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.loggers.entries import Tags
from itwin_profile.recording.samples import Row, or_none
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.timeline.growth import MIN_GPU_GROWTH_MIB, Growth, min_host_growth_MiB, steady_growth

if TYPE_CHECKING:
    from itwin_profile.backends.host import HostSource

_MIN_CHANGE = 0.05  # for a new event
_MIN_CHANGE_MIB = 64
_MIN_PERIOD_S = 1.9
_MAX_PERIOD_S = 60.0
_PERIOD_OVER_AGE = 0.005
_MAX_POINTS = 240
_MIN_WATCHED_S = 10.0
_MAX_HORIZON = 30  # times as long as the growth has been watched. A trend says little of what lies further ahead.
_OOM_COUNTS = 3  # The oldest is from before the process began to die.


class _Series:
    """Readings at even distances, which double whenever there are too many."""

    def __init__(self) -> None:
        self.times_s: list[float] = []
        self.values_MiB: list[float] = []
        self._period_s = 0.0

    def add(self, elapsed_s: float, value_MiB: float | None) -> None:
        if value_MiB is not None and (not self.times_s or elapsed_s - self.times_s[-1] >= self._period_s):
            self.times_s.append(elapsed_s)
            self.values_MiB.append(value_MiB)
        if len(self.times_s) > _MAX_POINTS:
            del self.times_s[1::2], self.values_MiB[1::2]
            self._period_s = 0.9 * (self.times_s[1] - self.times_s[0])

    def nearing(self, limit_MiB: float | None, min_MiB: float) -> Growth | None:
        watched_s = self.times_s[-1] - self.times_s[0] if self.times_s else 0.0
        if not limit_MiB or watched_s < _MIN_WATCHED_S:
            return None
        growth = steady_growth(self.times_s, self.values_MiB, min_MiB)
        return growth if growth and growth.seconds_until(limit_MiB) <= _MAX_HORIZON * watched_s else None


class MemoryWatch:
    """`ranks_on_node` share the host's limit."""

    def __init__(self, pid: int, ranks_on_node: int, event_log: EventLog) -> None:
        import psutil

        self._event_log, self._ranks_on_node = event_log, ranks_on_node
        self._limit_MiB = (
            min(cgroups.memory_limit_bytes(pid) or math.inf, psutil.virtual_memory().total) / BYTES_PER_MIB
        )
        self._counters = cgroups.oom_kill_counters(pid)
        self._oom_kills = deque([cgroups.oom_kills(self._counters)], _OOM_COUNTS)
        self.torch_MiB: tuple[float, float] | None = None
        self._recorded: dict[str, float | None] = {}
        self._due_s = 0.0
        self._host, self._reserved = _Series(), _Series()
        self._gpus: dict[int, _Series] = {}
        self._warned: set[str] = set()

    @property
    def has_seen_oom_kill(self) -> bool:
        """Whether the kernel has just killed a process of the job's group for lack of memory."""
        return (cgroups.oom_kills(self._counters) or 0) > (self._oom_kills[0] or 0)

    def add(self, rows: list[Row], host: "HostSource", is_training: bool) -> None:
        elapsed_s = rows[0].elapsed_s
        if is_training:
            self._host.add(elapsed_s, or_none(rows[0].host_memory_used_MiB))
            for row in rows:
                self._gpus.setdefault(row.device, _Series()).add(elapsed_s, or_none(row.memory_used_MiB))
        if elapsed_s < self._due_s:
            return
        self._due_s = elapsed_s + min(max(_PERIOD_OVER_AGE * elapsed_s, _MIN_PERIOD_S), _MAX_PERIOD_S)
        self._oom_kills.append(cgroups.oom_kills(self._counters))
        self.record(elapsed_s, reserved_MiB := host.reserved_MiB())
        if is_training:
            self._reserved.add(elapsed_s, reserved_MiB)
            self._forecast()

    def record(self, elapsed_s: float, reserved_MiB: float | None) -> None:
        allocated_MiB, torch_reserved_MiB = self.torch_MiB or (None, None)
        facts = {
            "host_limit_MiB": self._limit_MiB,
            "host_reserved_MiB": reserved_MiB or self._recorded.get("host_reserved_MiB"),
            "shm_free_MiB": _free_MiB("/dev/shm"),
            "torch_allocated_MiB": allocated_MiB,
            "torch_reserved_MiB": torch_reserved_MiB,
        }
        if any(_has_changed(self._recorded.get(name), value) for name, value in facts.items()):
            self._recorded = {name: value and round(value) for name, value in facts.items()}
            self._event_log.event("memory", elapsed_s=elapsed_s, **self._recorded)

    def _forecast(self) -> None:
        share_MiB = self._limit_MiB / self._ranks_on_node
        growth = self._host.nearing(share_MiB, min_host_growth_MiB(share_MiB))
        if growth and not growth.only_fills(self._reserved.values_MiB):
            self._warn("host", growth, share_MiB)
        for number, series in self._gpus.items():
            capacity_MiB = self._event_log.device_facts(number).get("memory_total_MiB")
            if capacity_MiB and (growth := series.nearing(capacity_MiB, MIN_GPU_GROWTH_MIB)):
                self._warn("GPU", growth, capacity_MiB)

    def _warn(self, kind: str, growth: Growth, limit_MiB: float) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            text = f"{kind} memory has grown steadily {growth}. {growth.forecast(limit_MiB)} Save a checkpoint."
            self._event_log.log(Tags({f"job_{kind.lower()}_memory_warning": text}, on_job_too=True))
            self._event_log.warn(text)


def _has_changed(before: float | None, now: float | None) -> bool:
    return now is not None and (
        before is None or abs(now - before) >= max(_MIN_CHANGE * before, _MIN_CHANGE_MIB) or now < 1 <= before
    )


def _free_MiB(folder: str) -> float | None:
    with suppress(OSError):
        return shutil.disk_usage(folder).free / BYTES_PER_MIB
    return None
