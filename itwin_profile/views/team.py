"""A listing of many jobs: as tables, as JSON, as CSV, and as one page."""

import csv
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from itwin_profile.analysis.job_record import JobRecord
from itwin_profile.analysis.team import Ledger, Totals
from itwin_profile.common.arithmetic import ratio
from itwin_profile.common.text import for_spreadsheet
from itwin_profile.common.units import JOULES_PER_KWH, UNKNOWN, format_duration, format_number, format_percent
from itwin_profile.views import pages
from itwin_profile.views.tables import Table, with_coverage

MAX_ROWS = 50
_MAX_BARS = 12
_MAX_PAGE_ROWS = 500
_FIGURES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "gpu_hours": ("GPU-hours", format_number),
    "gpu_utilization_percent": ("Busy", format_percent),
    "gpu_energy_J": ("kWh", lambda joules: format_number(ratio(joules, JOULES_PER_KWH))),
    "gpu_cost": ("Rent", format_number),
    "carbon_g": ("kg CO2e", lambda grams: format_number(ratio(grams, 1000))),
    "idle_gpu_hours": ("Idle", format_number),
    "savable_gpu_hours": ("Savable", format_number),
    "lost_gpu_hours": ("Lost", format_number),
}
_ALWAYS_SHOWN = ("gpu_hours", "gpu_utilization_percent", "gpu_energy_J")
_LEGEND = (
    "Idle, savable and lost are GPU-hours: those in which a GPU did no work, those that following the findings would "
    "save, and those since the last checkpoint of a job that died."
)


def tables(ledger: Ledger, by: str | None, sort: str | None) -> list[Table]:
    total = ledger.total()
    first = group_table(ledger.groups(by, sort), by, total) if by else job_table(ledger, sort, total, MAX_ROWS)
    arrays = group_table({} if by else ledger.groups("array"), "array", total, has_total=False)
    if by:
        first = replace(first, note=" ".join([first.note, *notes(ledger, total)]).strip())
    return [table for table in (first, arrays, line_table(ledger)) if table.rows]


def job_table(ledger: Ledger, sort: str | None, total: Totals, max_rows: int) -> Table:
    """By default the newest jobs, the newest last."""
    skipped = max(len(ledger) - max_rows, 0)
    first, names = skipped if sort in (None, "started") else 0, _shown_figures(total)
    records = [record for record, _ in islice(ledger.jobs(sort or "started"), first, first + max_rows)]
    has_users = len({record.user for record in records}) > 1
    columns = ["Job", *["User"] * has_users, "Started", "State", "Time"]
    rows = [[*_job_cells(record, has_users), *_job_figures(record, names)] for record in records]
    rows.append(["Total", *[""] * (len(columns) - 1), *_cells(total.figures, names)])
    more = [f"{skipped:,} more jobs are in the total; --json and -o jobs.csv have them all."] if skipped else []
    note = " ".join([*more, *notes(ledger, total)])
    return Table("Jobs", [*columns, *(_FIGURES[name][0] for name in names)], rows, note)


def group_table(groups: Mapping[str, Totals], by: str, total: Totals, has_total: bool = True) -> Table:
    names, shown = _shown_figures(total), [*islice(groups.items(), _MAX_PAGE_ROWS), *[("Total", total)] * has_total]
    rows = [[name, f"{own.jobs:,}", f"{own.failed_jobs:,}", *_cells(own.figures, names)] for name, own in shown]
    columns = [by.capitalize(), "Jobs", "Failed", *(_FIGURES[name][0] for name in names)]
    return Table(f"By {by}", columns, rows, "A job counts for each of its findings." if by == "finding" else "")


def line_table(ledger: Ledger) -> Table:
    rows = [
        [
            line.location or UNKNOWN,
            line.script or UNKNOWN,
            line.kind,
            f"{line.jobs:,}",
            format_number(line.savable_gpu_hours),
        ]
        for line in ledger.worst_lines()
    ]
    return Table("The lines to mend first", ["Line", "Script", "Finding", "Jobs", "Savable GPU-hours"], rows)


def notes(ledger: Ledger, total: Totals) -> list[str]:
    lacking = [f"{_FIGURES[name][0]} ({count:,})" for name, count in total.unknown.items() if name in total.sums]
    told = [_LEGEND] if total.sums.keys() & {"idle_gpu_hours", "lost_gpu_hours"} else []
    told += [f"Some jobs lack a figure, and its total leaves them out: {', '.join(lacking)}."] if lacking else []
    told += ["The total leaves out simulated jobs."] if total.jobs < len(ledger) else []
    return ["All these jobs are SIMULATED, and so are the totals."] * ledger.counts_simulated + told + ledger.notes


def write_json(ledger: Ledger, by: str | None, sort: str | None, file: TextIO) -> None:
    """A job to a line, so that none has to wait in memory."""
    file.write('{"jobs": [')
    for number, (record, details) in enumerate(ledger.jobs(sort or "started")):
        entry = {**record._asdict(), "waste": [each._asdict() for each in record.waste], **details}
        file.write(f"{',' if number else ''}\n{json.dumps(entry)}")
    rest = {
        "total": ledger.total().to_dict(),
        "groups": _entries(ledger.groups(by, sort), by) if by else [],
        "arrays": _entries(ledger.groups("array"), "array"),
        "lines": [line._asdict() for line in ledger.worst_lines()],
        "notes": ledger.notes,
    }
    file.write(f"\n],{json.dumps(rest, indent=2).removeprefix('{')}\n")


def write_csv(ledger: Ledger, by: str | None, sort: str | None, file: TextIO) -> None:
    """A row for each job, or for each group. An unknown figure is an empty cell."""
    columns = [by, "jobs", "failed_jobs", *_FIGURES] if by else [*JobRecord._fields[:-2], "findings", "run_id"]
    entries: Iterable[dict[str, Any]] = _entries(ledger.groups(by, sort), by) if by else ()
    if not by:
        records = (record for record, _ in ledger.jobs(sort or "started"))
        entries = ({**each._asdict(), "findings": " ".join(found.kind for found in each.waste)} for each in records)
    writer = csv.writer(file)
    writer.writerow(columns)
    for entry in entries:
        writer.writerow(for_spreadsheet(cell) if isinstance(cell := entry[name], str) else cell for name in columns)


def write_page(ledger: Ledger, by: str | None, sort: str | None, path: Path) -> None:
    total = ledger.total()
    kinds = dict.fromkeys(filter(None, [by, "user", "experiment", "week", "script", "finding", "array"]))
    groups = {kind: own for kind in kinds if len(own := ledger.groups(kind)) > (kind not in (by, "array"))}
    page = (
        pages.templates()
        .get_template("team.html")
        .render(
            title="GPU use",
            total=total,
            tiles=[(_tile_name(name), *_cells(total.figures, [name])) for name in _shown_figures(total)],
            notes=notes(ledger, total),
            lines=line_table(ledger),
            charts={kind: _bars(own, kind) for kind, own in groups.items() if kind != "finding"},
            groups=[group_table(own, kind, total, has_total=False) for kind, own in groups.items()],
            jobs=job_table(ledger, sort or "savable", total, _MAX_PAGE_ROWS),
        )
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _bars(groups: Mapping[str, Totals], kind: str) -> list[dict[str, Any]]:
    """The hatched part is idle."""
    shown = list(groups.items())[-_MAX_BARS:] if kind == "week" else list(groups.items())[:_MAX_BARS]
    longest = max(own.sums.get("gpu_hours", 0.0) for _, own in shown) or 1.0
    bars = []
    for name, own in shown:
        hours, idle = own.figures["gpu_hours"], own.figures["idle_gpu_hours"]
        figure = format_number(hours) + (f" ({format_number(idle)} idle)" if idle is not None else "")
        shares = {"share": (hours or 0) / longest, "idle_share": min(idle or 0, hours or 0) / longest}
        bars.append({"name": name, "detail": "", "figure": figure, **shares})
    return bars


def _tile_name(name: str) -> str:
    return _FIGURES[name][0] + (" GPU-hours" if name.endswith("_gpu_hours") else "")


def _shown_figures(total: Totals) -> list[str]:
    return [name for name in _FIGURES if name in _ALWAYS_SHOWN or total.sums.get(name)]


def _cells(figures: Mapping[str, float | None], names: list[str]) -> list[str]:
    return [_FIGURES[name][1](figures[name]) for name in names]


def _job_cells(record: JobRecord, has_users: bool) -> list[str]:
    name = f"{record.name} ({record.job_id})" if record.name not in (None, record.job_id) else record.job_id
    started = datetime.fromtimestamp(record.started_at).strftime("%Y-%m-%d %H:%M") if record.started_at else UNKNOWN
    state = f"{record.state}, SIMULATED" if record.simulated else record.state
    return [name, *[record.user or UNKNOWN] * has_users, started, state, format_duration(record.duration_s)]


def _job_figures(record: JobRecord, names: list[str]) -> list[str]:
    cells = dict(zip(names, _cells(record._asdict(), names), strict=True))
    cells["gpu_energy_J"] = with_coverage(cells["gpu_energy_J"], record.gpu_energy_coverage)
    return list(cells.values())


def _entries(groups: Mapping[str, Totals], by: str) -> list[dict[str, Any]]:
    return [{by: name, **own.to_dict()} for name, own in groups.items()]
