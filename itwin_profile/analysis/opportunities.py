"""What a job could gain although its GPU is busy. Each kind needs a measured cost, and not only a setting."""

import math
from collections.abc import Iterator
from dataclasses import replace

from itwin_profile.analysis.advice import format_speedups, in_yaml
from itwin_profile.analysis.counts import padding_percent
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Opportunity, Steady
from itwin_profile.analysis.step_model import StepModel
from itwin_profile.analysis.thresholds import MAX_SPEEDUP, MIN_JUDGED_S
from itwin_profile.common.units import format_number
from itwin_profile.recording.computation import CHOSEN_ATTENTION, Computation
from itwin_profile.recording.lines import DATA_PARALLEL
from itwin_profile.recording.steps import quantile_s

_MIN_SHARE = 0.25  # of a step, that the wasteful work must take
_MIN_WORKING_PERCENT = 70  # With less, the host would hide what a faster GPU gains.
_MIN_IDLE_SHARE = 0.15
_MIN_DATA_PARALLEL_SHARE = 0.1
_LINK_BYTES_PER_S = 450e9  # NVLink 4, in one direction. PCIe has a tenth of that.
_MIN_EVALUATION_SHARE = 0.2
_MIN_QUEUED_CORES = 0.3
_LARGER_BATCH = 4
_MAX_MEMORY_SHARE = 0.8
_SURE_PART = 0.6  # of a gain on paper. Casts, the host and small shapes take the rest.
_ROOFLINE = "the step's shapes and the card's peaks"
_IDLE_TIME = "the GPU's idle time, of which we cannot tell how much this causes"


def find_opportunities(ranks: list[RankData], steady: Steady | None) -> list[Opportunity]:
    """The largest first. Ranks compute alike, so the first speaks for all."""
    rank = next((rank for rank in ranks if rank.has_steady_state and rank.gpus), None)
    if rank is None or steady is None or steady.working_percent is None or steady.duration_s < MIN_JUDGED_S:
        return []
    own = rank.judged[-1].record.computation or Computation()
    found = [*_host(rank, own, steady), *_data_parallel(rank, own, steady), *_frequent_evaluation(rank, own)]
    if steady.working_percent >= _MIN_WORKING_PERCENT:
        found += _padding(ranks, rank, steady.working_percent / 100)
        if model := StepModel.of(rank, own, steady):
            found += [*_full_precision(rank, model, steady), *_slow_attention(model), *_small_batch(rank, model)]
    found.sort(key=lambda each: -each.min_speedup * each.max_speedup)
    return [_complete(each, own) for each in found]


def _complete(found: Opportunity, own: Computation) -> Opportunity:
    location, source = own.lines.get(found.location or found.kind, [found.location, None])
    found = replace(found, location=location, source=source, max_speedup=min(found.max_speedup, MAX_SPEEDUP))
    results = " That changes the results slightly." if found.changes_results else ""
    where = f" See {location}." if location else ""
    return replace(found, message=f"{found.evidence}{where} {found.advice} {format_speedups(found)}{results}")


def _speedup(share: float, times: float = math.inf) -> float:
    """Amdahl's law, for a share of the time that gets `times` as fast."""
    return 1 / max(1 - share + share / times, 1 / MAX_SPEEDUP)


def _full_precision(rank: RankData, model: StepModel, steady: Steady) -> Iterator[Opportunity]:
    own, peaks = model.computation, model.peaks
    precision = max(("fp32", "tf32"), key=lambda name: model.products(name).likely)
    share, ratio = model.products(precision), peaks.half / (peaks.tflops(precision) or peaks.half)
    if own.forbids_tf32 or own.precision in ("bf16", "fp16") or share.likely < _MIN_SHARE:
        return
    evidence = (
        f"About {share.likely:.0%} of a step goes to products and convolutions in {precision}, "
        f"which this card computes {ratio:.0f} times as fast in 16 bits."
    )
    if steady.tensor_activity_percent is not None:
        evidence += f" Its tensor cores were active {steady.tensor_activity_percent:.0f}% of the time."
    has_bf16 = own.has_bf16 or peaks.tf32 is not None or "MI" in rank.gpus[0].device["name"]
    edit = f'with torch.autocast("cuda", dtype=torch.{"bfloat16" if has_bf16 else "float16"}):'
    parts = "the forward pass" if own.fp32_only else "the forward pass and the loss"
    advice = f"Put `{edit}` around {parts}" + ("" if has_bf16 else ", and use a GradScaler") + "."
    if own.fp32_only:
        advice += (
            f" Keep {' and '.join(own.fp32_only)} out of autocast, with `.float()` inputs, or the step will raise."
        )
    else:
        advice += in_yaml(rank, f"set config.precision={'bf16' if has_bf16 else 'fp16'}")
    if precision == "fp32" and (peaks.tf32 or 0) > peaks.fp32:
        advice += ' `torch.set_float32_matmul_precision("high")` gains a part of that, with no other edit.'
    if not own.is_compiled:
        advice += " The model is not compiled either: after this, try `torch.compile(model)`."
    # At best the products take more than we think, and the rest moves half the bytes.
    most = min(1.5 * share.likely, 1.0)
    best = _speedup(model.working_share, 1 / (most / ratio + (1 - most) / 2))
    least = _speedup(_SURE_PART * share.least, ratio)
    yield Opportunity("full_precision", evidence, advice, least, best, _ROOFLINE, changes_results=True, edit=edit)


def _slow_attention(model: StepModel) -> Iterator[Opportunity]:
    own, share = model.computation, model.scores
    if share.likely < _MIN_SHARE or CHOSEN_ATTENTION in own.lines:
        return
    evidence = (
        f"About {share.likely:.0%} of a step goes to writing and reading attention scores, "
        f"for sequences of {own.attention_length:,}."
    )
    edit = "torch.nn.functional.scaled_dot_product_attention(q, k, v)"
    advice = (
        f"Use `{edit}`, with the same mask, which never stores them. In Transformers that is "
        '`attn_implementation="sdpa"`, and in MultiheadAttention `need_weights=False`.'
    )
    best = _speedup(min(2.5 * share.likely, model.working_share))
    yield Opportunity(
        "slow_attention", evidence, advice, _speedup(_SURE_PART * share.least), best, _ROOFLINE, edit=edit
    )


def _small_batch(rank: RankData, model: StepModel) -> Iterator[Opportunity]:
    record, share, memory_share = rank.judged[-1].record, model.weights, rank.peak_memory_share
    capacity_MiB, passes = rank.gpus[0].device.get("memory_total_MiB"), model.computation.backward_passes
    if share.likely < 2 * _MIN_SHARE or not (memory_share and capacity_MiB):
        return
    held_MiB = record.gpu_times.held_MiB[-1] if record.gpu_times and record.gpu_times.held_MiB else 0.0
    held_share = held_MiB / capacity_MiB
    if held_share + _LARGER_BATCH * (memory_share - held_share) > _MAX_MEMORY_SHARE:
        return
    evidence = (
        f"About {share.likely:.0%} of a step goes to moving weights, which takes as long for any batch, "
        f"and the job uses {memory_share:.0%} of the GPU's memory."
    )
    advice = f"Make the batch {_LARGER_BATCH} times as large"
    advice += ", and accumulate as many times fewer." if passes >= _LARGER_BATCH else ", and tune the learning rate."
    least = _speedup(_SURE_PART * share.least, _LARGER_BATCH)
    yield Opportunity(
        "small_batch",
        evidence,
        advice,
        least,
        _LARGER_BATCH,
        f"{_ROOFLINE}, per sample",
        changes_results=passes < _LARGER_BATCH,
        location=record.loader.built_at if record.loader else None,
    )


def _padding(ranks: list[RankData], rank: RankData, working_share: float) -> Iterator[Opportunity]:
    share, loader = (padding_percent(ranks) or 0.0) / 100, rank.judged[-1].record.loader
    if share < _MIN_SHARE:
        return
    advice = (
        "Pad each batch only to its longest sequence, and batch sequences of like length, or pack them. "
        'In Transformers: `padding="longest"` and `group_by_length=True`.'
    )
    yield Opportunity(
        "padding",
        f"Padding is {share:.0%} of the batches, and the GPU computes it like any token.",
        advice,
        _speedup(_SURE_PART / 2 * working_share * share),
        _speedup(1 - (1 - share) ** 2),
        "the masks, per token; attention grows with the square of the length",
        changes_results=True,
        location=loader.built_at if loader else None,
    )


def _frequent_evaluation(rank: RankData, own: Computation) -> Iterator[Opportunity]:
    """A host that runs ahead waits for training's kernels inside the evaluation, so the steps' lengths must agree."""
    stages = rank.judged[-1]
    if not (own.evaluation_s and stages.pace):
        return
    seconds = sum(end.at - start.at for start, end in stages.pace)
    steps = sum(end.steps - start.steps for start, end in stages.pace)
    times = stages.record.gpu_times
    usual_s = quantile_s(times.step_bins if times and times.step_bins else stages.record.step_bins, 0.5) or 0.0
    share = min(sum(own.evaluation_s.values()), seconds - steps * usual_s) / seconds
    if share < _MIN_EVALUATION_SHARE:
        return
    yield Opportunity(
        "frequent_evaluation",
        f"Evaluation takes {share:.0%} of the time between the steps.",
        "Evaluate a quarter as often, or on a part of the data. Only early stopping would notice.",
        _speedup(share, 2),
        _speedup(min(1.2 * share, (1 + share) / 2)),
        "the measured time, for evaluating half as often to never",
        location=max(own.evaluation_s, key=lambda line: own.evaluation_s[line]),
    )


def _data_parallel(rank: RankData, own: Computation, steady: Steady) -> Iterator[Opportunity]:
    """Its copies read as busy, and no computation hides them."""
    if not (own.is_data_parallel or rank.has_called(DATA_PARALLEL)) or len(rank.judged[-1].call.gpus) < 2:
        return
    idle_share = 1 - (steady.working_percent or 0) / 100
    copying_share = min(2 * own.weight_bytes / _LINK_BYTES_PER_S * steady.steps / steady.duration_s, 1 - idle_share)
    if idle_share + copying_share < _MIN_DATA_PARALLEL_SHARE:
        return
    yield Opportunity(
        "data_parallel",
        "DataParallel copies the model to each GPU in every step, and drives them all from one interpreter. "
        f"Its GPUs were idle for {idle_share:.0%} of the steady state, and copying takes at least {copying_share:.0%}.",
        "Use `DistributedDataParallel(model)` with a DistributedSampler, and start it with torchrun.",
        _speedup((idle_share + copying_share) / 10),
        1.25 * _speedup(min(idle_share + 4 * copying_share, (1 + idle_share) / 2)),
        "the idle time, and the size of the model",
    )


def _host(rank: RankData, own: Computation, steady: Steady) -> Iterator[Opportunity]:
    """Settings that slow the host down. Their cost is the idle time at the lines that they slow."""

    def by_idle_time(kind: str, evidence: str, advice: str, activities: tuple[str, ...]) -> Iterator[Opportunity]:
        idle_s = sum(line.idle_s for line in rank.judged_lines if line.site.activity in activities)
        idle_share = 1 - (steady.working_percent or 0) / 100
        if (share := min(idle_s / rank.judged_s, idle_share)) >= _MIN_IDLE_SHARE:
            evidence += f" The GPU was idle for {share:.0%} of the steady state while that slowed the host."
            best = 1.25 * _speedup(idle_share)  # They also add to the GPU's work.
            yield Opportunity(kind, evidence, advice, _speedup(share / 10), best, _IDLE_TIME)

    computing = ("compute", "gpu_wait")
    if own.debug_modes:
        evidence = f"The job runs with {' and '.join(own.debug_modes)}."
        yield from by_idle_time("debug_mode", evidence, "Switch that off, unless you are hunting a bug.", computing)
    if own.threads > own.cores and own.queued_cores >= _MIN_QUEUED_CORES:
        evidence = (
            f"torch uses {own.threads} threads on {own.cores:g} core(s), "
            f"and on average {format_number(own.queued_cores)} of them waited for a core."
        )
        advice = f"Call `torch.set_num_threads({max(int(own.cores), 1)})`, or set OMP_NUM_THREADS to that."
        yield from by_idle_time("oversubscribed_cpu", evidence, advice, (*computing, "host"))
