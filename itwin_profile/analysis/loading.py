"""The findings about getting batches to the GPU. Their advice is checked against the loader and the rank's cores."""

import math
from collections.abc import Iterator
from dataclasses import replace

from itwin_profile.analysis.advice import in_yaml, quote
from itwin_profile.analysis.idleness import Idleness
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_COPY_BYTES_PER_S
from itwin_profile.common.units import BYTES_PER_MIB, format_number
from itwin_profile.recording.lines import COPY_FROM_GPU, DATA_LOADING
from itwin_profile.recording.steps import LoaderFacts

_MAX_WAITING_WORKERS = 8  # beyond the number of cores, for loading that mostly waits
_MOSTLY_WAITING_CORES = 0.4  # for each process that loads
_MIN_SPARE_CORES = 0.4
_WORKERS_MARGIN = 1.25  # Batches differ in their cost.
_RESTART_SHARE = 0.6  # of the loading time, from which the start of workers is the cause
_PINNED_SHARE = 0.3  # of a copy's time. PCIe 4 and 5 carry 25 and 50 GB/s from pinned memory, and 10 from pageable.


def input_bound(rank: RankData) -> Iterator[Finding]:
    # Where the events missed part of the loading, such as the start of workers, they still give a least time.
    timed_s = sum(times.loading_s for stages in rank.judged if (times := stages.steady_gpu_times))
    timed_s = min(timed_s, sum(line.idle_s for line in rank.judged_lines))
    if not (idle := Idleness(rank, lambda site: site.cause == DATA_LOADING, timed_s)).matters("input_bound"):
        return
    evidence, loader = idle.evidence("during data loading"), rank.judged[-1].record.loader
    if loader is None:
        advice = "Load the next batches while the GPU works, or preprocess the data once, ahead of training."
        yield idle.finding("input_bound", evidence, advice)
    elif not loader.workers:
        yield _without_workers(idle, evidence, loader)
    elif not loader.is_persistent and loader.other_wait_s < (1 - _RESTART_SHARE) * idle.host_s:
        yield _restarting_workers(idle, evidence, loader)
    else:
        yield _slow_workers(idle, evidence, loader)


def copy_bound(rank: RankData) -> Iterator[Finding]:
    """No kernel runs during a copy. One that does not block the host shows at the host's next wait."""
    loader = rank.judged[-1].record.loader
    idle = Idleness(rank, lambda site: site.activity == "copy")
    if not idle.matters("copy_bound"):
        idle = Idleness(rank, lambda site: site.activity in ("copy", "gpu_wait"))
        if not (idle.matters("copy_bound") and loader and loader.pins and _batches_explain(idle, loader)):
            return
    if idle.worst.cause == COPY_FROM_GPU:
        advice = (
            "Copy less: reduce the result on the GPU first. "
            "Or copy it into a pinned tensor with non_blocking=True, and synchronize before you read that."
        )
        yield idle.finding("copy_bound", idle.evidence("during copies from the GPU"), advice, _pinning_gain_s(idle))
    else:
        yield _upload(idle, loader if loader and _batches_explain(idle, loader) else None)


def _upload(idle: Idleness, loader: LoaderFacts | None) -> Finding:
    """`loader` is given if its batches are what is copied."""
    evidence = idle.evidence("during copies to the GPU")
    is_blocking = idle.worst.activity == "copy" and "non_blocking" not in idle.rank.sources.get(idle.worst.location, "")
    unblock = f", and pass `non_blocking=True` at {idle.worst.location}" if is_blocking else ""
    if loader is None:
        advice = (  # We cannot see the sizes, and a small copy takes as long from pinned memory.
            "Keep that data on the GPU if it fits. Else join many small copies into one, "
            f"or pin a large tensor once, with `.pin_memory()`{unblock}."
        )
        return idle.finding("copy_bound", evidence, advice, _pinning_gain_s(idle))
    size = format_number((loader.step_bytes or 0) / BYTES_PER_MIB, "MiB")
    evidence += f" A step's batches are {size}, in {'pinned' if loader.pins else 'pageable'} memory."
    if loader.pins:
        advice = (
            "The batches are pinned already. Send fewer bytes, such as uint8 that you convert on the GPU, "
            "or copy the next batch on a second stream while this one is computed."
        )
        return idle.finding("copy_bound", evidence, advice, gain_s=0.0)
    advice = f"{_set(loader, 'pin_memory=True')}{unblock}.{in_yaml(idle.rank, 'set config.pin_gpu_memory=true')}"
    return _edited(idle.finding("copy_bound", evidence, advice, _pinning_gain_s(idle)), loader, "pin_memory=True")


def _pinning_gain_s(idle: Idleness) -> float:
    return (1 - _PINNED_SHARE) * idle.seconds


def _batches_explain(idle: Idleness, loader: LoaderFacts) -> bool:
    steps = sum(stages.steady.steps if stages.steady else stages.call.progress.steps for stages in idle.rank.judged)
    return not loader.uses_cuda and (loader.step_bytes or 0) * steps >= MIN_COPY_BYTES_PER_S * idle.seconds


def _without_workers(idle: Idleness, evidence: str, loader: LoaderFacts) -> Finding:
    rank = idle.rank
    count = _advised_workers(rank, loader, idle.host_s / max(rank.judged_s - idle.seconds, 1e-6))
    if obstacle := _obstacle(loader, count):
        return idle.finding("input_bound", evidence, f"{_cheaper('that line')} {obstacle}")
    edit = f"num_workers={count}" if loader.changes_between_epochs else f"num_workers={count}, persistent_workers=True"
    advice = f"The DataLoader has no workers. {_set(loader, edit)}."
    if loader.repeats_in_workers:
        advice += " More workers would each repeat the whole stream, unless its `__iter__` shards by get_worker_info()."
    if not loader.forks:
        advice += ' Workers import your script, so keep its work below `if __name__ == "__main__":`.'
    advice += in_yaml(rank, f"set config.num_workers_dataloader={count}")
    # The workers can deliver no faster than they share the loading.
    return _edited(idle.finding("input_bound", evidence, advice, rank.judged_s - idle.host_s / count), loader, edit)


def _restarting_workers(idle: Idleness, evidence: str, loader: LoaderFacts) -> Finding:
    advice = f"The DataLoader starts its workers anew for each epoch. {_set(loader, 'persistent_workers=True')}."
    if loader.changes_between_epochs:
        advice += " They then keep their copy of the dataset, so share with them what you change in it between epochs."
    found = idle.finding("input_bound", evidence, advice, line=idle.worst.location)
    return _edited(replace(found, changes_results=loader.changes_between_epochs), loader, "persistent_workers=True")


def _slow_workers(idle: Idleness, evidence: str, loader: LoaderFacts) -> Finding:
    rank, lines = idle.rank, idle.rank.judged[-1].call.stream.profile.get("worker_lines", {})
    line, line_share = "", 0.0
    if sum(lines.values()) > 0:
        line = max(lines, key=lambda line: lines[line])
        line_share = lines[line] / sum(lines.values())
        evidence += f" The DataLoader's workers spend {line_share:.0%} of their time at {quote(rank, line)}."
    cheaper = _cheaper("that line" if line else "the Dataset")
    count = _advised_workers(rank, loader, loader.workers * rank.judged_s / max(rank.judged_s - idle.seconds, 1e-6))
    if obstacle := _obstacle(loader, count):
        return idle.finding("input_bound", evidence, f"{cheaper} {obstacle}", line_share * rank.judged_s, line)
    edit = f"num_workers={count}"
    advice = f"{_set(loader, edit)}, where it has {loader.workers}. Or: {cheaper}"
    advice += in_yaml(rank, f"set config.num_workers_dataloader={count}")
    found = idle.finding("input_bound", evidence, advice, (1 - loader.workers / count) * rank.judged_s, line)
    return _edited(found, loader, edit)


def _advised_workers(rank: RankData, loader: LoaderFacts, needed: float) -> int:
    """No more than the loader has, where more would not help."""
    used = max(loader.workers, 1) if rank.cores_in_use is None else rank.cores_in_use
    idle_cores = rank.judged[-1].call.stream.profile.get("idle_cores")
    cores = loader.cores if idle_cores is None else min(loader.cores, used + idle_cores)
    if loader.repeats_in_workers:
        most = 1
    elif used < _MOSTLY_WAITING_CORES * max(loader.workers, 1):
        most = max(round(cores), _MAX_WAITING_WORKERS, 2 * loader.workers)
    else:
        most = round(cores) if cores - used >= _MIN_SPARE_CORES else 0
    return min(math.ceil(_WORKERS_MARGIN * needed) + 1, most)


def _obstacle(loader: LoaderFacts, count: int) -> str | None:
    """Why more workers are not the cure."""
    if loader.uses_cuda and not loader.workers:
        return "Workers would crash, since the dataset uses CUDA: to add some, move that to the training loop first."
    if count > loader.workers:
        return None
    if loader.repeats_in_workers:
        return "More workers would each repeat the whole stream, unless its `__iter__` shards by get_worker_info()."
    return f"Workers cannot help, since the {loader.cores:g} core(s) of this rank are full. More cores would."


def _cheaper(what: str) -> str:
    return f"Make {what} cheaper, for instance by doing its work once, ahead of training."


def _set(loader: LoaderFacts, edit: str) -> str:
    return f"Give the DataLoader{f' at {loader.built_at}' if loader.built_at else ''} `{edit}`"


def _edited(found: Finding, loader: LoaderFacts, edit: str) -> Finding:
    return replace(found, edit=edit, edit_location=loader.built_at)
