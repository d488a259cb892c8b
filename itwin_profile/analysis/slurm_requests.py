"""What a job asked Slurm for, against what it used, and the lines for next time."""

import math

import numpy as np

from itwin_profile.analysis.memory import peak_host_MiB
from itwin_profile.analysis.results import Request, Summary
from itwin_profile.common.arithmetic import grouped
from itwin_profile.recording import endings
from itwin_profile.timeline.calls import Call

_MARGIN = 1.25  # Jobs vary, and a peak may fall between two readings.
_OWN_MEMORY_MIB = 512  # for the launcher, the sampler and the page cache
_OWN_TIME_S = 120  # to deliver the results
_WORTH_A_CHANGE = 0.8  # A request stays unless the new one is below this share of it.
_CORES_QUANTILE = 0.95
_NEEDS_THE_HOST = ("input_bound", "host_bound")


def slurm_requests(summary: Summary, calls: list[Call]) -> list[Request]:
    """`calls` are those of the last attempt's ranks. A job that has not finished may need more than it has shown."""
    events = [event for call in calls if (event := call.stream.last("allocation"))]
    if not events or summary.running:
        return []
    asked, kind = events[-1], summary.ending.kind if summary.ending else None
    is_whole = summary.complete and not summary.ending
    nodes = list(grouped(calls, lambda call: call.stream.start.host).values())

    def advised(name: str, needed: float, has_run_out: bool = False) -> float | None:
        if has_run_out:
            return 2 * float(asked[name])
        return needed if is_whole and not _WORTH_A_CHANGE * asked[name] < needed <= asked[name] else None

    requests, cores = [], None
    if asked.get("cores") and (used := max(map(_cores_in_use, nodes))):
        tasks = asked.get("tasks") or 1
        cores = advised("cores", tasks * math.ceil(_MARGIN * used / tasks))
        if cores and (cores > asked["cores"] or any(found.kind in _NEEDS_THE_HOST for found in summary.findings)):
            cores = None  # The findings say whether more would help.
        line = f"#SBATCH --cpus-per-task={cores // tasks:.0f}" if cores else None
        requests.append(Request("cores", asked["cores"], used, line))
    if asked.get("memory_MiB") and (used := peak_host_MiB(calls) or 0.0):
        needed_MiB = 1024 * math.ceil((_MARGIN * used + _OWN_MEMORY_MIB) / 1024)
        MiB = advised("memory_MiB", needed_MiB, kind == endings.HOST_OUT_OF_MEMORY)
        line = f"#SBATCH --mem={math.ceil(MiB / 1024)}G" if MiB else None
        if asked.get("is_memory_per_core") and (MiB or cores):  # Fewer cores would take memory with them.
            line = f"#SBATCH --mem-per-cpu={math.ceil((MiB or needed_MiB) / (cores or asked['cores']))}M"
        requests.append(Request("memory_MiB", asked["memory_MiB"], used, line))
    if asked.get("gpus") and summary.knows_all_ranks and (used := max(map(_gpus_in_use, nodes))):
        line = f"#SBATCH --gpus-per-node={used}" if is_whole and used < asked["gpus"] else None
        requests.append(Request("gpus", asked["gpus"], used, line))
    if asked.get("time_s"):
        used = max(call.end for call in calls) - (asked.get("started_at") or min(call.start for call in calls))
        seconds = advised("time_s", 60 * math.ceil((_MARGIN * used + _OWN_TIME_S) / 60), kind == endings.TIME_LIMIT)
        line = f"#SBATCH --time={seconds // 3600:02.0f}:{seconds % 3600 // 60:02.0f}:00" if seconds else None
        requests.append(Request("time_s", asked["time_s"], used, line))
    return requests


def _cores_in_use(node: list[Call]) -> float:
    """The sum of its ranks' usual peaks."""
    cores = 0.0
    for own in grouped(node, lambda call: call.rank).values():
        percents = np.concatenate([call.host["cpu_utilization_percent"] for call in own])
        percents = percents[~np.isnan(percents)]
        cores += float(np.quantile(percents, _CORES_QUANTILE)) / 100 if len(percents) else 0.0
    return cores


def _gpus_in_use(node: list[Call]) -> int:
    return len({trace.uuid for call in node for trace in call.gpus})
