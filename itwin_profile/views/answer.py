"""What every view says first: whether the job went well and was measured well, its verdict, and what to change."""

import re
from typing import NamedTuple

from itwin_profile.analysis.advice import format_gain
from itwin_profile.analysis.results import BUSY_ENOUGH_PERCENT, Finding, RankSummary, Summary
from itwin_profile.common.units import format_duration, format_energy, format_number, format_ranks
from itwin_profile.recording.profile import MIN_COVERAGE

_NOTED_PERCENT = 3  # of waiting, from which a heading mentions it
_MAX_TOP_FINDINGS = 3
_TITLES = {
    "input_bound": "The GPU waits for data",
    "checkpoint_bound": "The GPU waits for checkpoints",
    "host_bound": "The GPU waits for your Python code",
    "sync_bound": "The host and the GPU take turns",
    "launch_bound": "The kernels are too small to keep the GPU busy",
    "gc_pauses": "The GPU waits for garbage collection",
    "recompiling": "The model is compiled again and again",
    "slow_startup": "The job is slow to start",
    "unexplained_idle": "The GPU is idle, and the cause is not proved",
    "waiting": "The GPU spins and does no work",
    "straggler": "One rank holds up the others",
    "throttled": "The GPU is throttled",
    "memory_growth": "Memory keeps growing",
    "unused_gpu": "A GPU is not used",
    "stalled": "Training stalled",
}


class Banner(NamedTuple):
    """Something that the reader must know before trusting the figures."""

    is_severe: bool
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title} {self.text}"


def banners(summary: Summary) -> list[Banner]:
    return [*filter(None, (_ending(summary), _coverage(summary), _simulation(summary)))]


def live_banners(summary: Summary) -> list[Banner]:
    """While a job runs, its state says the rest."""
    return [*filter(None, [_simulation(summary)])] if summary.running else banners(summary)


def _ending(summary: Summary) -> Banner | None:
    until = "The figures cover the time until then."
    if summary.failed:
        raised = sorted((rank for rank in summary.ranks if rank.outcome == "raised"), key=lambda rank: rank.duration_s)
        what = _failure(raised[0], summary) if raised else "Its command ended with an error."
        return Banner(True, "The job failed.", f"{what} The whole error is in its stderr. {until}")
    if killed := [rank for rank in summary.ranks if rank.outcome == "killed"]:
        who = format_ranks(rank.rank for rank in killed).capitalize() if summary.world_size > 1 else "It"
        what = f"{who} stopped after {format_duration(min(rank.duration_s for rank in killed))}, before training ended."
        return Banner(True, "The job was killed.", f"{what} Look for a time limit or a lack of memory. {until}")
    return Banner(False, "The job is still running.", "The figures cover the time so far.") if summary.running else None


def _failure(rank: RankSummary, summary: Summary) -> str:
    who, failure = f"rank {rank.rank}" if summary.world_size > 1 else "it", rank.failure
    what = f"{failure.error} at {failure.location}" if failure else "an exception"
    source = f": `{failure.source}`" if failure and failure.source else ""
    return f"After {format_duration(rank.duration_s)}, {who} raised {what}{source}."


def _coverage(summary: Summary) -> Banner | None:
    coverages = {"energy": summary.gpu_energy_coverage, "utilisation": summary.gpu_utilization_coverage}
    gaps = [
        f"The {name} covers {share or 0:.0%} of the GPUs' time."
        for name, share in coverages.items()
        if summary.gpus and (share or 0) < MIN_COVERAGE
    ]
    gaps += [f"There is no recording from {format_ranks(summary.missing_ranks)}."] * bool(summary.missing_ranks)
    gaps += ["The job may have had ranks that nothing measured."] * (not summary.knows_all_ranks)
    gaps += ["A part of the recording is damaged."] * any("is damaged" in note for note in summary.quality)
    return Banner(False, "The job was only partly measured.", " ".join(gaps)) if gaps else None


def _simulation(summary: Summary) -> Banner | None:
    text = (
        "It is busy whenever the model computes, and its power is made up."
        if summary.follows_job
        else "Its readings are made up, and say nothing about this job."
    )
    return Banner(False, "The GPU is SIMULATED.", text) if summary.simulated else None


def is_healthy(summary: Summary) -> bool:
    """Measured well, and found busy. Having no finding is not enough."""
    if banners(summary) or summary.findings or not summary.complete or not summary.knows_idle_time:
        return False
    percent = _steady_percent(summary)
    if percent is None:
        percent = 100 - summary.idle_percent - summary.waiting_percent
    return percent >= BUSY_ENOUGH_PERCENT


def headline(summary: Summary) -> tuple[str, str]:
    """The verdict as a heading, and the rest of it. Where there is a steady state, that leads."""
    heading, rest = [*re.split(r"[:.] ", summary.verdict, maxsplit=1), ""][:2]
    percent, steady = _steady_percent(summary), summary.steady
    if steady is None or percent is None:
        return heading.rstrip("."), rest[:1].upper() + rest[1:]
    span = f"The steady state is the training that follows {format_duration(summary.startup_s)} of start-up."
    idle = "idle or waiting" if (steady.gpu_utilization_percent or 0) - percent >= _NOTED_PERCENT else "idle"
    state = f"busy {percent:.0f}%" if percent >= BUSY_ENOUGH_PERCENT else f"{idle} {100 - percent:.0f}%"
    whole = f"With the start-up, the GPU was idle {summary.idle_percent:.0f}% of the time."
    notes = ["A waiting GPU reads as busy but does no work, as when it waits for another rank."] * (idle != "idle")
    notes += [each.capitalize() for each in re.findall(r"its tensor cores .*", rest)]
    return f"GPU {state} of the steady state", " ".join([span, whole, *notes])


def top_findings(summary: Summary) -> tuple[list[Finding], list[Finding]]:
    """Those for the first screen, and the rest. The rest has any that would repeat an earlier one's advice."""
    first_with_advice = {each.advice: each for each in reversed(summary.findings)}
    top = [each for each in summary.findings if first_with_advice[each.advice] is each][:_MAX_TOP_FINDINGS]
    return top, [each for each in summary.findings if each not in top]


def _steady_percent(summary: Summary) -> float | None:
    return summary.steady.working_percent if summary.steady and summary.knows_idle_time else None


def finding_title(finding: Finding) -> str:
    return _TITLES.get(finding.kind, finding.kind)


def without_findings(summary: Summary) -> str:
    if is_healthy(summary):
        return "The job is healthy. It kept its GPUs busy, and we found nothing to change."
    if not summary.knows_idle_time:
        return "Findings need a GPU's utilisation." + " To try them on a simulated GPU, set backend to demo." * (
            not summary.gpus
        )
    if banners(summary):
        return "The part that was measured has no finding about speed."
    return "No one cause costs enough for a finding. The GPU was idle at times all the same, so see the causes."


def total_sentence(summary: Summary) -> str:
    """The energy with its coverage, and the steady pace."""
    gpus, steady = f"{len(summary.gpus)} GPU" + "s" * (len(summary.gpus) != 1), summary.steady
    text = f"The job took {format_duration(summary.duration_s)}"
    if summary.gpu_energy_J is not None:
        coverage = f"coverage {summary.gpu_energy_coverage or 0:.0%}"
        text += f" and {format_energy(summary.gpu_energy_J)} on {gpus} ({coverage})"
    return f"{text}, at {format_number(steady.steps_per_s, 'steps/s')} in the steady state." if steady else f"{text}."


def closing_lines(summary: Summary) -> list[str]:
    """The banners, the verdict, the total and the top finding."""
    lines = [*map(str, banners(summary)), summary.verdict, total_sentence(summary)]
    lines += [without_findings(summary)] * (not summary.gpus)
    for top in summary.findings[:1]:
        which = f"Top finding of {len(summary.findings)}" if summary.findings[1:] else "Finding"
        lines += [f"{which} ({top.kind}): {top.evidence}", f"Try: {top.advice} {format_gain(top)}".rstrip()]
    return lines
