"""What a job's charts show over time: its curves, and strips for its start-up, its waiting and its phases."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording.lines import START_UP
from itwin_profile.recording.metrics import PACE_KEYS, pace_values
from itwin_profile.recording.tallies import PHASE
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.curves import job_curves, launches, resample, thin
from itwin_profile.timeline.stages import Stages, startup_spans
from itwin_profile.timeline.traces import Array, Trace

WAITING = "waiting at idle power"
_WAITING_COLUMN = "waiting_percent"
# These keep a report under a few megabytes.
_MAX_POINTS = 3000
_MAX_STRIP_CELLS = 600
_MAX_HEATMAP_CELLS = 150_000
_MAX_PHASE_STRIPS = 16
_MIN_WAITING_SHARE = 0.01


class Curve(NamedTuple):
    """One figure over time."""

    title: str
    times: Array
    values: Array


class Charts:
    """Its times are in `unit`, and leave out the wait between a job and its resumption."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls, self._launches = calls, launches(calls)
        self._starts = [min(call.start for call in launch) for launch in self._launches]
        self._ends = [max(call.end for call in launch) for launch in self._launches]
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

    def pace_curves(self) -> list[Curve]:
        """The first rank's step time, and its throughput in the finest unit that was counted."""
        first_rank = min((call.rank for call in self._calls if call.rank is not None), default=None)
        points: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for number, launch in enumerate(self._launches):
            for call in (call for call in launch if call.rank == first_rank):
                for start, end in Stages(call).pace:
                    at = float(self._place(number, np.array(call.start + (start.at + end.at) / 2)))
                    for key, value in pace_values(start, end).items():
                        points[key].append((at, value))
        step_time, samples, tokens = PACE_KEYS
        titles = {step_time: "Step time, s", tokens: "Tokens/s of a rank", samples: "Samples/s of a rank"}
        series = [(title, np.array(points[key])) for key, title in titles.items() if points[key]][:2]
        return [Curve(title, *thin(pairs[:, 0], pairs[:, 1], _MAX_POINTS)) for title, pairs in series]

    def strips(self) -> tuple[Array, dict[str, Array]]:
        """The edges of the cells, and the share of each cell that each strip takes. Phases are the first rank's."""
        grids = self._grids(_MAX_STRIP_CELLS, per_interval=4)
        sizes = np.cumsum([0, *(len(grid) - 1 for grid in grids)])
        marks: dict[str, Array] = defaultdict(lambda: np.zeros(sizes[-1]))
        phases: dict[str, Array] = defaultdict(lambda: np.zeros(sizes[-1]))
        first_rank = min((call.rank for call in self._calls if call.rank is not None), default=None)
        for number, (launch, edges) in enumerate(zip(self._launches, grids, strict=True)):
            cells = slice(sizes[number], sizes[number + 1])
            own = [call for call in launch if call.rank == first_rank]
            if startup_s := self._startup_s(launch, own):
                marks[START_UP][cells] = _shares(np.clip(edges - edges[0], 0, startup_s), edges)
            if traces := [_with_waiting(trace) for call in launch for trace in call.gpus if _waits(trace)]:
                percents = [resample([trace], _WAITING_COLUMN, edges) for trace in traces]
                marks[WAITING][cells] = np.nan_to_num(percents).max(axis=0) / 100
            for call in own:
                for name in call.tallies.names(PHASE):
                    seconds = call.tallies.totals_at(name, edges - call.start)[:, 1]
                    if seconds[-1] > 0:
                        phases["/".join(name[1:])][cells] += _shares(seconds, edges)
        kept = sorted(phases, key=lambda path: -phases[path].sum())[:_MAX_PHASE_STRIPS]
        marks.update({f"phase {path}": phases[path] for path in phases if path in kept})
        if others := [phases[path] for path in phases if path not in kept]:
            marks[f"{len(others)} other phases"] = np.minimum(np.sum(others, axis=0), 1)
        return self._joined(grids), dict(marks)

    def ranks(self) -> tuple[Array, list[int], dict[str, Array]]:
        """The edges of the cells, the ranks, and for how much of each cell each rank's GPU was busy, and waiting."""
        ranks = sorted({call.rank for call in self._calls if call.rank is not None})
        grids = self._grids(min(_MAX_HEATMAP_CELLS / max(len(ranks), 1), _MAX_STRIP_CELLS))
        columns = {"GPU busy": "utilization_percent"}
        if any(_waits(trace) for call in self._calls for trace in call.gpus):
            columns[f"GPU {WAITING}"] = _WAITING_COLUMN
        blocks: dict[str, list[list[Array]]] = {title: [] for title in columns}
        for launch, edges in zip(self._launches, grids, strict=True):
            by_rank = grouped(launch, lambda call: call.rank)
            traces = [[_with_waiting(trace) for call in by_rank.get(rank, []) for trace in call.gpus] for rank in ranks]
            for title, column in columns.items():
                blocks[title].append([resample(own, column, edges) for own in traces])
        return self._joined(grids), ranks, {title: np.hstack(block) for title, block in blocks.items()}

    def _startup_s(self, launch: list[Call], own: list[Call]) -> float | None:
        """From the launch's start. Calls that end before the rank's first step are start-up throughout."""
        if spans := startup_spans([Stages(call) for call in own]):
            return spans[-1].call.start + spans[-1].end_s - min(call.start for call in launch)
        rank = own[0].rank if own else None
        until_first_step = startup_spans([Stages(call) for call in self._calls if call.rank == rank])
        return np.inf if any(span.call in own for span in until_first_step) else None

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


def _shares(totals_s: Array, edges: Array) -> Array:
    """Of each cell, from a running total of seconds at its edges."""
    return np.asarray(np.clip(np.diff(totals_s) / np.diff(edges), 0, 1))


def _waits(trace: Trace) -> bool:
    return (trace.waiting_s or 0) > _MIN_WAITING_SHARE * trace.duration_s


def _with_waiting(trace: Trace) -> Trace:
    shares = trace.waiting_shares if _waits(trace) else np.broadcast_to(0.0, trace["duration_s"].shape)
    return replace(trace, columns={**trace.columns, _WAITING_COLUMN: 100 * shares})
