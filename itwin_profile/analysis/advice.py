"""What all findings share: what mending one would gain, and their sentences."""

from dataclasses import replace

from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding, Opportunity
from itwin_profile.analysis.thresholds import MAX_SPEEDUP
from itwin_profile.common.arithmetic import ratio, times, total
from itwin_profile.common.units import format_duration, format_energy, format_number


def finding(
    kind: str,
    rank: int | None,
    evidence: str,
    advice: str,
    seconds: float | None = None,
    energy_J: float | None = None,
    stack: list[str] | None = None,
    speedup: float | None = None,
) -> Finding:
    """Its message is left to `complete`."""
    return Finding(kind, rank, "", evidence, advice, seconds, energy_J, stack, speedup)


def whose(rank: RankData) -> str:
    return "The GPU" if rank.calls[0].stream.start.rank.world_size == 1 else f"Rank {rank.rank}'s GPU"


def judged_span(rank: RankData) -> str:
    return "the steady state" if rank.has_steady_state else "the run"


def quote(rank: RankData, location: str) -> str:
    return f"{location}: `{source}`" if (source := rank.sources.get(location)) else location


def at_line(found: Finding, rank: RankData, location: str | None) -> Finding:
    return replace(found, location=location or None, source=rank.sources.get(location or "") or None)


def in_yaml(rank: RankData, *changes: str) -> str:
    """The sentence that follows advice, with those of the `changes` whose keys `TorchTrainer` serves in this job."""
    served = {key for stages in rank.judged for key in stages.record.trainer_keys}
    named = [change for change in changes if served & set(change.replace("=", " ").split())]
    return f" In the trainer's YAML: {', or '.join(named)}." if named else ""


def speedup_without(seconds: float, duration_s: float) -> float | None:
    speedup = ratio(duration_s, max(duration_s - seconds, 0.0))
    return speedup if speedup and 1 < speedup <= MAX_SPEEDUP else None


def complete(found: Finding, ranks: list[RankData], gpu_hour_price: float | None) -> Finding:
    """Add what its speed-up would save, and the message."""
    if found.expected_speedup is not None:
        saved_s = max(rank.judged_s for rank in ranks) * (1 - 1 / found.expected_speedup)
        gpu_hours = saved_s / 3600 * len({trace.uuid for rank in ranks for trace in rank.gpus})
        found = replace(found, saved_gpu_hours=gpu_hours, saved_cost=times(gpu_hour_price, gpu_hours))
        # The work stays, and only the time at idle power goes. A throttled GPU would draw more instead.
        idle_W = total([rank.idle_power_W for rank in ranks])
        if idle_W is not None and found.seconds is not None and found.kind != "throttled":
            # Ranks step together, so the cost and the saving are both those of all their GPUs.
            found = replace(found, energy_J=idle_W * found.seconds, saved_energy_J=idle_W * min(saved_s, found.seconds))
    costs = [format_duration(found.seconds)] if found.seconds is not None else []
    if found.energy_J is not None:
        costs.append(format_energy(found.energy_J))
    cost = f"Cost: about {' and '.join(costs)}." if costs else ""
    return replace(found, message=" ".join(filter(None, [found.evidence, cost, found.advice, format_gain(found)])))


def format_gain(found: Finding) -> str:
    if found.expected_speedup is None:
        return ""
    savings = []
    if found.saved_gpu_hours:
        savings.append(format_number(found.saved_gpu_hours, "GPU-hours"))
    if found.saved_energy_J:
        savings.append(format_energy(found.saved_energy_J))
    if found.saved_cost:
        savings.append(f"{format_number(found.saved_cost)} in GPU rent")
    listed = " and ".join(filter(None, [", ".join(savings[:-1]), *savings[-1:]]))
    saving = f", which would save {listed} in a job like this" if savings else ""
    return f"Expect about {format_speedup(found.expected_speedup)} times the speed{saving}."


def format_range(found: Opportunity) -> str:
    most = f"over {MAX_SPEEDUP:.0f}" if found.max_speedup >= MAX_SPEEDUP else format_speedup(found.max_speedup)
    return f"{format_speedup(found.min_speedup)} to {most}"


def format_speedups(found: Opportunity) -> str:
    return f"Expect {format_range(found)} times the speed, by {found.basis}."


def format_speedup(speedup: float) -> str:
    return f"{speedup:.1f}" if speedup >= 1.25 else f"{speedup:.2f}"
