"""What every view says first: whether the job went well and was measured well, its verdict, and what to change."""

from typing import NamedTuple

from itwin_profile.analysis.advice import format_gain
from itwin_profile.analysis.results import Ending, Finding, Summary
from itwin_profile.common.units import format_duration, format_energy, format_number, format_ranks
from itwin_profile.recording import endings
from itwin_profile.timeline.usage import MIN_COVERAGE

_MAX_TOP_FINDINGS = 3
_SPEED_STILL_MATTERS = (endings.EXCEPTION, endings.TIME_LIMIT, endings.CANCELLED, endings.INTERRUPTED)
_MIN_TELLING_S = 6.0
_MIN_REPEATED_SHARE = 0.02


class Banner(NamedTuple):
    """Something that the reader must know before trusting the figures."""

    is_severe: bool
    title: str
    text: str
    ending: Ending | None = None  # for a page, which shows its line and its stacks

    def __str__(self) -> str:
        return f"{self.title} {self.text}"


def banners(summary: Summary) -> list[Banner]:
    return [*filter(None, (_ending(summary), _repeated(summary), _coverage(summary), _simulation(summary)))]


def live_banners(summary: Summary) -> list[Banner]:
    """While a job runs, its state says the rest."""
    if summary.running:
        return [*filter(None, [_ending(summary) if summary.hang or summary.ending else None, _simulation(summary)])]
    return banners(summary)


def _ending(summary: Summary) -> Banner | None:
    if ending := summary.ending or summary.hang:
        parts = [ending.message, ending.loss, f"Try: {ending.advice}" if ending.advice else ""]
        title = ending.title if summary.ending else "The job seems to hang."
        return Banner(True, title, " ".join(filter(None, parts)), ending)
    return Banner(False, "The job is still running.", "The figures cover the time so far.") if summary.running else None


def _repeated(summary: Summary) -> Banner | None:
    if (summary.repeated_gpu_hours or 0) <= _MIN_REPEATED_SHARE * summary.gpu_hours:
        return None
    hours = format_number(summary.repeated_gpu_hours, "GPU-hours")
    text = f"It was restarted, and did {hours} twice: those since its last checkpoint. Save more often, or on SIGTERM."
    return Banner(False, "Some work was done twice.", text)


def _coverage(summary: Summary) -> Banner | None:
    coverages = {"energy": summary.gpu_energy_coverage, "utilisation": summary.gpu_utilization_coverage}
    gaps = [
        f"The {name} covers {share or 0:.0%} of the GPUs' time."
        for name, share in coverages.items()
        if summary.gpus and (share or 0) < MIN_COVERAGE
    ]
    if summary.missing_ranks:
        gaps.append(f"There is no recording from {format_ranks(summary.missing_ranks)}.")
    if not summary.knows_all_ranks:
        gaps.append("The job may have had ranks that nothing measured.")
    if summary.damaged:
        gaps.append("A part of the recording is damaged.")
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
    has_caveat = summary.ending or _repeated(summary) or _coverage(summary)
    return summary.complete and summary.is_busy and not (summary.findings or summary.opportunities or has_caveat)


def top_findings(summary: Summary) -> tuple[list[Finding], list[Finding]]:
    """Those for the first screen, and the rest. The rest has any that would repeat an earlier one's advice."""
    first_with_advice = {finding.advice: finding for finding in reversed(summary.findings)}
    top = [finding for finding in summary.findings if first_with_advice[finding.advice] is finding][:_MAX_TOP_FINDINGS]
    return top, [finding for finding in summary.findings if finding not in top]


def without_findings(summary: Summary) -> str:
    if is_healthy(summary):
        return "The job is healthy. It kept its GPUs busy, and we found nothing to change."
    if not summary.knows_idle_time:
        hint = "" if summary.gpus else " To try them on a simulated GPU, set backend to demo."
        return f"Findings need a GPU's utilisation.{hint}"
    if summary.ending or summary.hang:
        return "Until then, there was no finding about speed."
    if summary.opportunities:
        return "No one cause of idle time costs enough for a finding."
    if _repeated(summary):
        return "There is no finding about speed."
    if _coverage(summary) or summary.running:
        return "The part that was measured has no finding about speed."
    if summary.duration_s < _MIN_TELLING_S:
        return "It was too short to tell what to change. Measure for at least 10 s."
    return "No one cause costs enough for a finding. The GPU was idle at times all the same, so see the causes."


def verdict(summary: Summary) -> str:
    """For a place below the banners."""
    return f"Until then: {summary.verdict}" if summary.ending else summary.verdict


def total_sentence(summary: Summary) -> str:
    """The energy with its coverage, and the steady pace."""
    gpus, steady = "1 GPU" if len(summary.gpus) == 1 else f"{len(summary.gpus)} GPUs", summary.steady
    took = "has so far taken" if summary.running else "took"
    text = f"The job {took} {format_duration(summary.duration_s)}"
    if summary.gpu_energy_J is not None:
        coverage = f"coverage {summary.gpu_energy_coverage or 0:.0%}"
        text += f" and {format_energy(summary.gpu_energy_J)} on {gpus} ({coverage})"
    return f"{text}, at {format_number(steady.steps_per_s, 'steps/s')} in the steady state." if steady else f"{text}."


def closing_lines(summary: Summary, has_told_total: bool = False) -> list[str]:
    """The banners, the verdict, the total and the top finding. A lone call has told its total as it ended."""
    lines = [*map(str, banners(summary)), verdict(summary)]
    if not has_told_total:
        lines.append(total_sentence(summary))
    elif summary.steady:
        lines.append(f"The steady state ran at {format_number(summary.steady.steps_per_s, 'steps/s')}.")
    if not summary.gpus:
        lines.append(without_findings(summary))
    if summary.ending and summary.ending.kind not in _SPEED_STILL_MATTERS:
        return lines
    for top in summary.findings[:1]:
        which = f"Top finding of {len(summary.findings)}" if summary.findings[1:] else "Finding"
        lines += [f"{which} ({top.kind}): {top.evidence}", f"Try: {top.advice} {format_gain(top)}".rstrip()]
    for best in summary.opportunities[:1]:
        which = f"Top opportunity of {len(summary.opportunities)}" if summary.opportunities[1:] else "Opportunity"
        lines.append(f"{which} ({best.kind}): {best.message}")
    return lines
