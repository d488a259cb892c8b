"""The limits that a container or a scheduler has put on a process, from either version of Linux's control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def folders(controller: str, pid: int | str = "self") -> Iterator[Path]:
    """The process's own group and those above it, since a limit may be on any of them."""
    with suppress(OSError, ValueError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            top = ROOT / controller if controllers else ROOT
            own = top / path.lstrip("/")
            yield from (folder for folder in (own, *own.parents) if folder.is_relative_to(top))


def read_numbers(path: Path) -> list[int]:
    """Empty for a file that is missing, or that says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for word in path.read_text().split()]
    return []


def cpu_limit() -> float | None:
    """In cores."""
    limits = []
    for folder in folders("cpu"):
        pair = read_numbers(folder / "cpu.max")
        pair = pair or read_numbers(folder / "cpu.cfs_quota_us") + read_numbers(folder / "cpu.cfs_period_us")
        if len(pair) == 2 and min(pair) > 0:
            limits.append(pair[0] / pair[1])
    return min(limits, default=None)


def memory_limit_bytes(pid: int) -> int | None:
    """Version 1 gives a huge number for no limit."""
    paths = (folder / name for folder in folders("memory", pid) for name in ("memory.max", "memory.limit_in_bytes"))
    return min((limit for path in paths for limit in read_numbers(path)), default=None)


def oom_kill_counters(pid: int) -> list[Path]:
    """The files that count the kills for lack of memory in a process's own group. They outlast the process."""
    paths = (folder / name for folder in folders("memory", pid) for name in ("memory.events", "memory.oom_control"))
    return [path for path in paths if path.exists()][:1]


def oom_kills(counters: list[Path]) -> int | None:
    with suppress(OSError):
        for line in (line for path in counters for line in path.read_text().splitlines()):
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return None
