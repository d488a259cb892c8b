"""The finding that a GPU's clock was held down."""

from collections.abc import Iterator

import numpy as np

from itwin_profile.analysis.advice import finding, speedup_without, whose
from itwin_profile.analysis.ranks import RankData
from itwin_profile.analysis.results import Finding
from itwin_profile.analysis.thresholds import MIN_CLOCK_LOSS
from itwin_profile.backends.base import Throttle
from itwin_profile.common.arithmetic import ratio
from itwin_profile.common.kinds import matters

_THROTTLE_ADVICE = {
    Throttle.POWER: (
        "a lowered power limit",
        "Raise the limit if you may (nvidia-smi -pl); a power-capped GPU is slower, though often more efficient.",
    ),
    Throttle.HEAT: ("heat", "Have the node's cooling checked, or move to another node."),
    Throttle.BRAKE: ("its power brake", "Have the node's power supply checked, or move to another node."),
}


def throttling(rank: RankData) -> Iterator[Finding]:
    """The cost comes from the clock, and is unknown unless the GPU also worked at full speed."""
    for trace in rank.gpus:
        bits, is_working = np.nan_to_num(trace["throttle"]).astype(int), ~(trace["utilization_percent"] <= 10)
        if "default_power_limit_W" not in trace.device:
            bits &= ~int(Throttle.POWER)  # An earlier release set this bit at the default limit too.
        free_MHz = ratio(
            *trace.integral("sm_clock_MHz", (trace["throttle"] == 0) & (trace["utilization_percent"] > 50))
        )
        for reason, (name, advice) in _THROTTLE_ADVICE.items():
            is_held = ((bits & int(reason)) != 0) & is_working
            if not matters("throttled", held_s := float(trace["duration_s"][is_held].sum()), trace.duration_s):
                continue
            evidence = f"{whose(rank)} was slowed by {name} for {held_s / trace.duration_s:.0%} of the run"
            held_MHz = ratio(*trace.integral("sm_clock_MHz", is_held))
            if not (held_MHz and free_MHz):
                evidence += "; it never worked at full speed, so the cost is unknown."
                yield finding("throttled", rank.rank, evidence, advice)
            elif (slowed := 1 - held_MHz / free_MHz) >= MIN_CLOCK_LOSS:
                evidence += f", to {held_MHz:.0f} MHz from {free_MHz:.0f} MHz."
                joules, known_s = trace.integral("power_W", is_held)
                energy_J = slowed * joules if known_s else None
                speedup = speedup_without(slowed * held_s, trace.duration_s)
                yield finding("throttled", rank.rank, evidence, advice, slowed * held_s, energy_J, speedup=speedup)
