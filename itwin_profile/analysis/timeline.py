"""What a job's charts show over time: its curves, and strips for its start-up, its waiting and its phases."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from itwin_profile.analysis.curves import job_curves, launches, resample, thin
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.stages import Stages
from itwin_profile.analysis.traces import Array, Call, Trace, grouped
from itwin_profile.recording.profile import START_UP

WAITING, _WAITING_COLUMN = "waiting at idle power", "waiting_percent"
_MAX_POINTS, _MAX_STRIP_CELLS, _MAX_HEATMAP_CELLS = 3000, 600, 150_000
_MAX_PHASE_STRIPS, _MAX_PROFILES = 16, 40
_MIN_WAITING_SHARE = 0.01
_SHORT_PHASE = 2.0  # intervals. A row names one phase, so shorter ones would beat with the rows.


class Curve(NamedTuple):
    """One figure over time."""

    title: str
    times: Array
    values: Array


class Timeline:
    """Its times are in `unit`, and leave out the wait between a job and its resumption."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls, self._launches = calls, launches(calls)
        self._starts = [min(call.host.start for call in launch) for launch in self._launches]
        self._ends = [max(call.host.start + call.duration_s for call in launch) for launch in self._launches]
        self._offsets_s = np.cumsum([0.0, *np.subtract(self._ends, self._starts)])
        self.duration_s = duration_s = float(self._offsets_s[-1])
        self.unit, self._unit_s = (
            ("hours", 3600.0) if duration_s > 3 * 3600 else ("minutes", 60.0) if duration_s > 600 else ("seconds", 1.0)
        )
        self.has_gpus = any(call.gpus for call in calls)

    def curves(self) -> list[Curve]:
        """The job's utilisation and power; without a GPU, the host's load."""
        times, upper, lower = [], [], []
        for number, launch in enumerate(self._launches):
            curves = job_curves(launch, launch[0].stream.start.settings.probing_interval)
            times.append(self._place(number, (curves.edges[:-1] + curves.edges[1:]) / 2))
            hosts, has_gpus = [call.host for call in launch], self.has_gpus
            upper.append(
                curves.utilization_percent if has_gpus else resample(hosts, "cpu_utilization_percent", curves.edges)
            )
            lower.append(curves.power_W if has_gpus else resample(hosts, "host_memory_used_MiB", curves.edges))
        titles = ("GPU busy, %", "GPU power, W") if self.has_gpus else ("CPU, % of a core", "Host memory, MiB")
        return [
            Curve(title, *thin(np.concatenate(times), np.concatenate(values), _MAX_POINTS))
            for title, values in zip(titles, (upper, lower), strict=True)
        ]

    def strips(self) -> tuple[Array, dict[str, Array]]:
        """The edges of the cells, and the share of each cell that each strip takes. Phases are the first rank's."""
        grids = self._grids(_MAX_STRIP_CELLS, per_interval=4)
        sizes = np.cumsum([0, *(len(each) - 1 for each in grids)])
        marks: dict[str, Array] = defaultdict(lambda: np.zeros(sizes[-1]))
        phases: dict[str, Array] = defaultdict(lambda: np.zeros(sizes[-1]))
        first_rank = min(call.rank for call in self._calls)
        first_startups_s = RankData([call for call in self._calls if call.rank == first_rank]).startup_s_by_call
        for number, (launch, edges) in enumerate(zip(self._launches, grids, strict=True)):
            cells, first = slice(sizes[number], sizes[number + 1]), min(launch, key=lambda call: call.rank)
            if startup_s := first_startups_s.get(first) or Stages(first).startup_s:
                marks[START_UP][cells] = _shares([0, startup_s], [0, startup_s], edges - first.host.start)
            if any(_waits(trace) for call in launch for trace in call.gpus):
                shares = [
                    resample([_with_waiting(each)], _WAITING_COLUMN, edges) for call in launch for each in call.gpus
                ]
                marks[WAITING][cells] = np.nan_to_num(shares).max(axis=0) / 100
            for path, shares_of_phase in _phase_shares(first, edges).items():
                phases[path][cells] = shares_of_phase
        kept = sorted(phases, key=lambda path: -phases[path].sum())[:_MAX_PHASE_STRIPS]
        marks.update({f"phase {path}": phases[path] for path in phases if path in kept})
        if others := [phases[path] for path in phases if path not in kept]:
            marks[f"{len(others)} other phases"] = np.minimum(np.sum(others, axis=0), 1)
        return self._joined(grids), dict(marks)

    def ranks(self) -> tuple[Array, list[int], dict[str, Array]]:
        """The edges of the cells, the ranks, and for how much of each cell each rank's GPU was busy, and waiting."""
        ranks = sorted({call.rank for call in self._calls})
        grids = self._grids(min(_MAX_HEATMAP_CELLS / len(ranks), _MAX_STRIP_CELLS))
        columns = {"GPU busy": "utilization_percent"}
        if any(_waits(trace) for call in self._calls for trace in call.gpus):
            columns[f"GPU {WAITING}"] = _WAITING_COLUMN
        blocks: dict[str, list[list[Array]]] = {title: [] for title in columns}
        for launch, edges in zip(self._launches, grids, strict=True):
            traces = (_with_waiting(trace) for call in launch for trace in call.gpus)
            by_rank = grouped(traces, lambda trace: trace.stream.global_rank)
            for title, column in columns.items():
                blocks[title].append([resample(by_rank.get(rank, []), column, edges) for rank in ranks])
        return self._joined(grids), ranks, {title: np.hstack(each) for title, each in blocks.items()}

    def _place(self, launch: int, unix_times: Array) -> Array:
        return np.asarray((unix_times - self._starts[launch] + self._offsets_s[launch]) / self._unit_s)

    def _grids(self, max_cells: float, per_interval: int = 1) -> list[Array]:
        """For each launch, the edges of its cells in Unix time."""
        interval_s = self._calls[0].stream.start.settings.probing_interval
        cell_s = max(interval_s / per_interval, self.duration_s / max_cells)
        spans = zip(self._starts, self._ends, strict=True)
        return [np.linspace(start, end, max(round((end - start) / cell_s), 1) + 1) for start, end in spans]

    def _joined(self, grids: list[Array]) -> Array:
        return np.concatenate([[0.0], *(self._place(number, edges[1:]) for number, edges in enumerate(grids))])


def _shares(times_s: "Array | list[float]", totals_s: "Array | list[float]", edges_s: Array) -> Array:
    """From a running total of seconds."""
    return np.asarray(np.clip(np.diff(np.interp(edges_s, times_s, totals_s)) / np.diff(edges_s), 0, 1))


def _waits(trace: Trace) -> bool:
    return (trace.waiting_s or 0) > _MIN_WAITING_SHARE * trace.duration_s


def _with_waiting(trace: Trace) -> Trace:
    shares = trace.waiting_shares if _waits(trace) else np.broadcast_to(0.0, trace["duration_s"].shape)
    return replace(trace, columns={**trace.columns, _WAITING_COLUMN: 100 * shares})


def _phase_shares(call: Call, edges: Array) -> dict[str, Array]:
    """Long phases come from the rows, and short ones from how their totals grew."""
    stream, edges_s = call.stream, edges - call.host.start
    names = {event["number"]: event["path"] for event in stream.events("phase")}
    totals = {"/".join(each["path"]): each for each in stream.profile.get("phases", [])}
    short_s = _SHORT_PHASE * stream.start.settings.probing_interval
    short = [path for path, each in totals.items() if each["count"] > 1 and each["seconds"] < short_s * each["count"]]
    profiles = [*stream.earlier_profiles(_MAX_PROFILES), stream.profile] if short else []
    history = {
        profile.get("elapsed_s", call.duration_s): {"/".join(each["path"]): each["seconds"] for each in phases}
        for profile in profiles
        if (phases := profile.get("phases")) is not None
    }
    shares = {}
    for path in dict.fromkeys([*totals, *names.values()]):
        if path in short:
            times_s = sorted({0.0, *history})
            shares[path] = _shares(times_s, [history.get(at, {}).get(path, 0.0) for at in times_s], edges_s)
        elif inside := [number for number, name in names.items() if f"{name}/".startswith(f"{path}/")]:
            seconds = np.cumsum(np.isin(call.host["phase"], inside) * call.host["duration_s"], dtype=float)
            shares[path] = _shares(np.r_[0, call.host["elapsed_s"]], np.r_[0, seconds], edges_s)
    return shares
