"""Many jobs' totals, in all and by group. The jobs wait in a temporary database, so that memory stays flat."""

import json
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from itwin_profile.analysis.job_record import JobRecord, Waste
from itwin_profile.common.arithmetic import ratio

SUMMED = ("gpu_hours", "gpu_energy_J", "gpu_cost", "carbon_g", "idle_gpu_hours", "savable_gpu_hours", "lost_gpu_hours")
SORT_KEYS = {
    "started": "started_at",
    "gpu-hours": "gpu_hours",
    "energy": "gpu_energy_J",
    "rent": "gpu_cost",
    "carbon": "carbon_g",
    "idle": "idle_gpu_hours",
    "savable": "savable_gpu_hours",
    "lost": "lost_gpu_hours",
    "utilization": "gpu_utilization_percent",
}
_ASCENDING = ("started", "utilization")
_OF_ENERGY = ("gpu_energy_J", "carbon_g")
_WORST_LINES = 5
_UNKNOWN = "unknown"


def _week(record: JobRecord) -> str | None:
    return datetime.fromtimestamp(record.started_at).strftime("%G-W%V") if record.started_at else None


GROUPINGS: dict[str, Callable[[JobRecord], list[str | None]]] = {
    "user": lambda record: [record.user],
    "experiment": lambda record: [record.experiment],
    "script": lambda record: [record.script],
    "week": lambda record: [_week(record)],
    "finding": lambda record: list({each.kind: None for each in record.waste}) or ["none"],
    "array": lambda record: [record.array] if record.array else [],
}


class Part(NamedTuple):
    """The shares of a job's figures that count in a total. Jobs that used a GPU at once divide it."""

    of_hours: float = 1.0
    of_energy: float = 1.0


@dataclass
class Totals:
    """Each sum is over the jobs that have that figure."""

    jobs: int = 0
    failed_jobs: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    unknown: Counter[str] = field(default_factory=Counter)  # for each figure, the jobs that lack it
    _busy_hours: float = 0.0
    _rated_hours: float = 0.0

    def add(self, record: JobRecord, part: Part) -> None:
        self.jobs += 1
        self.failed_jobs += record.state not in ("complete", "running", "incomplete")
        for name in SUMMED:
            if (value := getattr(record, name)) is None:
                self.unknown[name] += 1
            else:
                share = part.of_energy if name in _OF_ENERGY else part.of_hours
                self.sums[name] = self.sums.get(name, 0.0) + share * value
        if record.gpu_utilization_percent is not None and record.gpu_hours:
            self._rated_hours += part.of_hours * record.gpu_hours
            self._busy_hours += part.of_hours * record.gpu_hours * record.gpu_utilization_percent / 100

    @property
    def figures(self) -> dict[str, float | None]:
        figures = {name: self.sums.get(name) for name in SUMMED}
        if not self.jobs:
            figures["gpu_hours"] = 0.0
        return {**figures, "gpu_utilization_percent": ratio(100 * self._busy_hours, self._rated_hours)}

    def to_dict(self) -> dict[str, Any]:
        return {"jobs": self.jobs, "failed_jobs": self.failed_jobs, **self.figures, "unknown": dict(self.unknown)}


class WastefulLine(NamedTuple):
    """One line of one script, over all the jobs that had the same finding there."""

    script: str | None
    location: str | None
    kind: str
    jobs: int
    savable_gpu_hours: float


class Ledger:
    """The jobs of a listing, each once. Simulated ones are listed, and stay out of every total."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}  # by the key of a job, where it does not count whole
        self.notes: list[str] = []
        self.counts_simulated = False  # for a listing that has nothing else, and says so
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE jobs (key TEXT PRIMARY KEY, record TEXT, details TEXT)")

    def add(self, key: str, record: JobRecord, details: dict[str, Any] | None = None) -> None:
        """A job with the same key as an earlier one is that one."""
        row = json.dumps(key), json.dumps(record._asdict()), json.dumps(details or {})
        self._database.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?)", row)

    def has_key_with(self, prefix: str) -> bool:
        first = json.dumps(prefix).removesuffix('"')
        row = self._database.execute("SELECT key FROM jobs WHERE key >= ? ORDER BY key LIMIT 1", [first]).fetchone()
        return bool(row and row[0].startswith(first))

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM jobs").fetchone()[0])

    def jobs(self, sort: str = "started") -> Iterator[tuple[JobRecord, dict[str, Any]]]:
        """Each with its details. Unknown figures come last."""
        value, order = f"json_extract(record, '$.{SORT_KEYS[sort]}')", "ASC" if sort in _ASCENDING else "DESC"
        rows = self._database.execute(f"SELECT rowid FROM jobs ORDER BY {value} IS NULL, {value} {order}, rowid")
        for row in rows:
            record, details = self._database.execute("SELECT record, details FROM jobs WHERE rowid = ?", row).fetchone()
            yield _record(record), json.loads(details)

    def total(self) -> Totals:
        totals = Totals()
        for record, part in self._counted():
            totals.add(record, part)
        return totals

    def groups(self, by: str, sort: str | None = None) -> dict[str, Totals]:
        """A job is in the group of each of its findings, with what that finding could save."""
        groups: dict[str, Totals] = defaultdict(Totals)
        for record, part in self._counted():
            for name in GROUPINGS[by](record):
                groups[name or _UNKNOWN].add(_of_finding(record, name) if by == "finding" else record, part)
        if sort == "started" or (sort is None and by == "week"):
            return dict(sorted(groups.items()))
        figure, sign = SORT_KEYS[sort or "gpu-hours"], 1 if sort in _ASCENDING else -1
        return dict(sorted(groups.items(), key=lambda group: sign * (group[1].figures[figure] or 0)))

    def worst_lines(self) -> list[WastefulLine]:
        hours: dict[tuple[str | None, str | None, str], float] = defaultdict(float)
        jobs: Counter[object] = Counter()
        for record, part in self._counted():
            for each in (each for each in record.waste if each.savable_gpu_hours):
                line = (record.script, each.location, each.kind)
                hours[line] += part.of_hours * (each.savable_gpu_hours or 0)
                jobs[line] += 1
        worst = sorted(hours, key=lambda line: -hours[line])[:_WORST_LINES]
        return [WastefulLine(*line, jobs[line], hours[line]) for line in worst]

    def _counted(self) -> Iterator[tuple[JobRecord, Part]]:
        for key, text in self._database.execute("SELECT key, record FROM jobs"):
            if not (record := _record(text)).simulated or self.counts_simulated:
                yield record, self.parts.get(json.loads(key), Part())


def script_name(path: str | None) -> str | None:
    """With its folder, since many are called train.py."""
    if not path or path.endswith("itwin_profile/launch/worker.py"):  # as earlier releases noted it under `run`
        return None
    return os.path.join(os.path.basename(os.path.dirname(path)), os.path.basename(path))


def _record(text: str) -> JobRecord:
    fields = json.loads(text)
    return JobRecord(**{**fields, "waste": tuple(Waste(*each) for each in fields["waste"])})


def _of_finding(record: JobRecord, kind: str | None) -> JobRecord:
    known = [each.savable_gpu_hours for each in record.waste if each.kind == kind and each.savable_gpu_hours]
    return record._replace(savable_gpu_hours=sum(known)) if known else record._replace(savable_gpu_hours=None)
