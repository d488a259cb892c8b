"""The trainer's use of its host: CPU, memory, and the processor packages' energy."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from itwin_profile.backends.node_energy import NodeMeter
from itwin_profile.common.units import BYTES_PER_MIB

POWERCAP = Path("/sys/class/powercap")
_IDLE_LOOKS = 5
_RESCAN_S = 2.0  # Listing children reads every process of the machine.
_PAGE_WALK_SHARE = 0.001  # of the time. Finding shared pages walks the page tables, and holds up page faults.


class HostReading(NamedTuple):
    """The host's figures for one interval."""

    cpu_utilization_percent: float | None  # 100 is one core
    memory_used_MiB: float | None
    cpu_energy_J: float | None  # since the source was made


class RaplMeter:
    """The energy of all CPU packages, which is the machine's and not only the trainer's."""

    def __init__(self, root: Path = POWERCAP) -> None:
        self._last_uJ: dict[Path, int] = {}
        self._total_uJ = 0
        self.problem = "this machine shows no RAPL counters"
        for zone in sorted(root.glob("intel-rapl:*")):
            try:
                # Other zones are parts of a package, or contain it.
                if (zone / "name").read_text().startswith("package"):
                    self._last_uJ[zone] = int((zone / "energy_uj").read_text())
            except (OSError, ValueError) as error:
                self.problem = f"the RAPL counters cannot be read ({error})"

    def read(self) -> float | None:
        try:
            for zone, last_uJ in self._last_uJ.items():
                now_uJ = self._last_uJ[zone] = int((zone / "energy_uj").read_text())
                wrapped_uJ = int((zone / "max_energy_range_uj").read_text()) if now_uJ < last_uJ else 0
                self._total_uJ += now_uJ - last_uJ + wrapped_uJ
        except (OSError, ValueError):
            return None
        return self._total_uJ / 1e6 if self._last_uJ else None


def _read_bytes(pid: int, name: str, *fields: str) -> int:
    """The sum of some sizes in a process's file under /proc, and 0 where the kernel does not give them."""
    try:
        lines = Path(f"/proc/{pid}/{name}").read_text(errors="replace").splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(fields))


def is_other_rank(pid: int) -> bool:
    """Whether a child was started as a rank of its own, as Lightning starts them."""
    own_rank = os.environ.get("LOCAL_RANK", "0")
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("LOCAL_RANK", own_rank) != own_rank
    return False


class IdleCores:
    """How many of the trainer's cores no process of the machine has used, as the median of the times between looks."""

    def __init__(self, trainer_pid: int) -> None:
        self._trainer_pid = trainer_pid
        self._looked_at, self._idle_s = time.monotonic(), self._read_s()
        self._recent: deque[float] = deque(maxlen=_IDLE_LOOKS)

    def look(self) -> float | None:
        now, idle_s = time.monotonic(), self._read_s()
        if idle_s is not None and self._idle_s is not None and now - self._looked_at >= 1:
            self._recent.append(max(idle_s - self._idle_s, 0.0) / (now - self._looked_at))
        self._looked_at, self._idle_s = now, idle_s
        return round(sorted(self._recent)[len(self._recent) // 2], 2) if self._recent else None

    def _read_s(self) -> float | None:
        with suppress(OSError, IndexError):
            times = psutil.cpu_times(percpu=True)
            return float(sum(times[core].idle + times[core].iowait for core in os.sched_getaffinity(self._trainer_pid)))
        return None


class HostSource:
    """Sums over the trainer and its children, less this process and any other rank that the trainer started.

    With `is_tree`, every process below counts.
    """

    def __init__(self, trainer_pid: int, powercap: Path = POWERCAP, is_tree: bool = False) -> None:
        self._is_tree = is_tree
        self._trainer = psutil.Process(trainer_pid)
        self._rapl = RaplMeter(powercap)
        self.node = NodeMeter()
        self.idle_cores = IdleCores(trainer_pid)
        self._processes = [self._trainer]
        self._cpu_s: dict[int, float] = {}
        self._read_at = self._scanned_at = time.monotonic()
        self._newest_pid = ""
        self._correction_bytes, self._corrected_pids, self._correction_due = 0, set[int](), 0.0
        self._read_processes()

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._processes}

    @property
    def is_trainer_stopped(self) -> bool:
        """Whether a signal has suspended the trainer."""
        with suppress(psutil.Error):
            return self._trainer.status() == psutil.STATUS_STOPPED
        return False

    def io_bytes(self) -> int:
        """All that the processes have read and written."""
        total = 0
        for process in self._processes:
            with suppress(psutil.Error, AttributeError, ValueError, RuntimeError):  # Not every kernel counts it.
                counters = process.io_counters()
                total += counters.read_chars + counters.write_chars
        return total

    def reserved_MiB(self) -> float | None:
        """The most memory that one of the processes has asked for, whether it has filled that yet or not."""
        return max(_read_bytes(pid, "status", "VmData:") for pid in self.pids) / BYTES_PER_MIB or None

    def read(self) -> HostReading:
        now = time.monotonic()
        if now - self._scanned_at >= _RESCAN_S or not self._newest_pid:
            self._scanned_at = now
            with suppress(psutil.Error):
                self._rescan()
        self.node.read()
        used_s, resident_bytes = self._read_processes()
        elapsed_s, self._read_at = now - self._read_at, now
        if not resident_bytes:
            return HostReading(None, None, self._rapl.read())
        # The kernel counts CPU time in ticks of 10 ms, too coarse for a shorter look.
        cpu_percent = 100 * used_s / elapsed_s if elapsed_s > 0.04 else None
        return HostReading(cpu_percent, self._count_once(resident_bytes, now) / BYTES_PER_MIB, self._rapl.read())

    def _count_once(self, resident_bytes: int, now: float) -> int:
        """Take off the pages that forked workers share with the trainer, which each of them reports."""
        if len(self._processes) == 1:
            return resident_bytes
        if now >= self._correction_due or self.pids != self._corrected_pids:
            proportional = [_read_bytes(pid, "smaps_rollup", "Pss_Anon:", "Pss_Shmem:") for pid in self.pids]
            self._correction_bytes = sum(proportional) - resident_bytes if any(proportional) else 0
            self._corrected_pids = self.pids
            self._correction_due = now + (time.monotonic() - now) / _PAGE_WALK_SHARE
        return max(resident_bytes + self._correction_bytes, 0)

    def _read_processes(self) -> tuple[float, int]:
        before, self._cpu_s, resident_bytes = self._cpu_s, {}, 0
        for process in self._processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                # Mapped files are left out: their pages are the kernel's cache, and it takes them back at need.
                allocated_bytes = _read_bytes(process.pid, "status", "RssAnon:", "RssShmem:")
                resident_bytes += allocated_bytes or process.memory_info().rss
                self._cpu_s[process.pid] = times.user + times.system
        return sum(max(cpu_s - before.get(pid, cpu_s), 0) for pid, cpu_s in self._cpu_s.items()), resident_bytes

    def _rescan(self) -> None:
        try:
            newest_pid = Path("/proc/loadavg").read_text().split()[-1]
        except OSError:
            newest_pid = str(time.monotonic())
        if newest_pid == self._newest_pid:
            return
        self._newest_pid = newest_pid
        family = {self._trainer.pid: self._trainer}
        for child in self._trainer.children(recursive=True):  # Parents come before their children.
            with suppress(psutil.Error):
                is_family = child.ppid() in family and child.pid != os.getpid()
                if is_family and (self._is_tree or not is_other_rank(child.pid)):
                    family[child.pid] = child
        self._processes = list(family.values())
