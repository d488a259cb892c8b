"""What all findings share: when something is worth a reader's time, what mending it would gain, and their sentences."""

from dataclasses import replace

from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding, ratio, total
from itwin_profile.common.units import format_duration, format_energy, format_number

MIN_SHARE, _MIN_SECONDS = 0.1, 1.5  # of the run; less is not worth a reader's time
_MAX_SPEEDUP = 20.0  # Beyond it, too little of the GPU's work was seen to say how long that takes.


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


def matters(seconds: float, duration_s: float, min_share: float = MIN_SHARE) -> bool:
    return duration_s > 0 and seconds >= max(min_share * duration_s, _MIN_SECONDS)


def whose(rank: RankData) -> str:
    return "The GPU" if rank.calls[0].stream.start.rank.world_size == 1 else f"Rank {rank.rank}'s GPU"


def judged_span(rank: RankData) -> str:
    return "the steady state" if rank.judged[0].steady else "the run"


def speedup_without(seconds: float, duration_s: float) -> float | None:
    speedup = ratio(duration_s, max(duration_s - seconds, 0.0))
    return speedup if speedup and 1 < speedup <= _MAX_SPEEDUP else None


def complete(found: Finding, ranks: list[RankData], gpu_hour_price: float | None) -> Finding:
    """Add what its speed-up would save, and the message."""
    if found.expected_speedup is not None:
        saved_s = max(rank.judged_s for rank in ranks) * (1 - 1 / found.expected_speedup)
        gpu_hours = saved_s / 3600 * len({trace.device["uuid"] for rank in ranks for trace in rank.gpus})
        found = replace(found, saved_gpu_hours=gpu_hours, saved_cost=ratio(gpu_hour_price, 1, gpu_hours))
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
    savings = [format_number(found.saved_gpu_hours, "GPU-hours")] * bool(found.saved_gpu_hours)
    savings += [format_energy(found.saved_energy_J)] * bool(found.saved_energy_J)
    savings += [f"{format_number(found.saved_cost)} in GPU rent"] * bool(found.saved_cost)
    listed = " and ".join(filter(None, [", ".join(savings[:-1]), *savings[-1:]]))
    saving = f", which would save {listed} in a job like this" * bool(savings)
    return f"Expect about {format_speedup(found.expected_speedup)} times the speed{saving}."


def format_speedup(speedup: float) -> str:
    return f"{speedup:.1f}" if speedup >= 1.25 else f"{speedup:.2f}"
