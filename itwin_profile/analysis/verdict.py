"""A job's verdict, in a sentence or two and as a headline."""

from itwin_profile.analysis.advice import format_range
from itwin_profile.analysis.results import Cause, Steady, Summary, format_cause_time
from itwin_profile.analysis.thresholds import BUSY_ENOUGH_PERCENT, LISTED_SHARE, LOW_TENSOR_PERCENT, NOTED_SHARE
from itwin_profile.common.units import format_duration

_NOTED_PERCENT = 100 * NOTED_SHARE
_MIN_UNMEASURED_S = 1.0  # A sensor's first and last windows may lack this much.
_MAX_LISTED_CAUSES = 3


def verdict(summary: Summary) -> str:
    claim, causes, notes = _parts(summary)
    if causes and not notes:
        return f"{claim}: {causes}"
    return " ".join([f"{claim}: {causes}." if causes else f"{claim}.", *notes])


def headline(summary: Summary) -> tuple[str, str]:
    """A heading, and the sentences below it. Where there is a steady state, that leads."""
    steady = summary.steady
    if steady is None or steady.working_percent is None or not summary.knows_idle_time:
        claim, causes, notes = _parts(summary)
        return claim, " ".join([f"{causes[0].upper()}{causes[1:]}.", *notes] if causes else notes)

    sentences = [
        f"The steady state is the training that follows {format_duration(summary.startup_s)} of start-up.",
        f"With the start-up, the GPU was idle {summary.idle_percent:.0f}% of the time.",
    ]
    not_working = "idle"
    if _waits(steady):
        not_working = "idle or waiting"
        example = "it waits for another rank" if summary.world_size > 1 else "its kernels spin or are very light"
        sentences.append(f"A waiting GPU reads as busy but does little work, as when {example}.")
    if note := _tensor_note(steady):
        sentences.append(f"{note.capitalize()}.")
    sentences = _opportunity_notes(summary) + sentences
    percent = steady.working_percent
    state = f"busy {percent:.0f}%" if summary.is_busy else f"{not_working} {100 - percent:.0f}%"
    return f"GPU {state} of the steady state", " ".join(sentences)


def _parts(summary: Summary) -> tuple[str, str, list[str]]:
    """The claim, what follows it after a colon, and further sentences."""
    if not summary.duration_s:
        return "Nothing has been measured", "", []
    if not summary.knows_idle_time:
        spent = _listed(summary.time_spent, summary)
        return _why_no_idle_time(summary), "", [f"The time went to: {spent}"] if spent else []

    span, notes = "of the run", []
    if (unmeasured_s := summary.unmeasured_s or 0.0) > max(NOTED_SHARE * summary.run_s, _MIN_UNMEASURED_S):
        span = f"of the {format_duration(summary.measured_s)} that were measured"
        notes.append(f"Nothing is known of the other {format_duration(unmeasured_s)}.")
    notes += _steady_notes(summary) + _opportunity_notes(summary)

    idle, waiting = summary.idle_percent, summary.waiting_percent
    if waiting > max(idle, _NOTED_PERCENT):
        also_idle = f", and it was idle for {idle:.0f}%" if idle >= _NOTED_PERCENT else ""
        return f"GPU waiting {waiting:.0f}% {span}", f"it read as busy but drew about its idle power{also_idle}", notes
    also_waiting = f", and waiting at idle power for {waiting:.0f}%" if waiting >= _NOTED_PERCENT else ""
    if summary.work_percent >= BUSY_ENOUGH_PERCENT:
        return f"GPU busy {summary.work_percent:.0f}% {span}{also_waiting}", "", notes
    return f"GPU idle {idle:.0f}% {span}{also_waiting}", _listed(summary.idle, summary), notes


def _why_no_idle_time(summary: Summary) -> str:
    if not summary.follows_job:
        return "The GPU readings are simulated"
    return "No GPU utilisation was measured" if summary.gpus else "No GPU was measured"


def _listed(causes: list[Cause], summary: Summary) -> str:
    items = []
    for cause in causes[:_MAX_LISTED_CAUSES]:
        if summary.share_of_run(cause.seconds) >= LISTED_SHARE:
            where = f" ({cause.location})" if cause.location else ""
            items.append(f"{format_cause_time(cause)} {cause.cause}{where}")
    return ", ".join(items)


def _steady_notes(summary: Summary) -> list[str]:
    steady = summary.steady
    if steady is None or (percent := steady.gpu_utilization_percent) is None:
        return []
    if note := _tensor_note(steady):
        return [f"In the steady state it read {percent:.0f}% busy, but {note}."]
    if abs(100 - percent - summary.idle_percent) < _NOTED_PERCENT:
        return []
    included = ", its waiting included" if _waits(steady) else ""
    return [f"In the steady state it was busy {percent:.0f}% of the time{included}."]


def _opportunity_notes(summary: Summary) -> list[str]:
    return [
        f"It could run {format_range(top)} times as fast. {top.title}."
        for top in summary.opportunities[:1]
        if summary.is_busy
    ]


def _tensor_note(steady: Steady) -> str | None:
    percent = steady.tensor_activity_percent
    if not percent or percent >= LOW_TENSOR_PERCENT or (steady.gpu_utilization_percent or 0) < BUSY_ENOUGH_PERCENT:
        return None
    return f"its tensor cores were active only {percent:.0f}% of the time, so it does little work"


def _waits(steady: Steady) -> bool:
    return (steady.waiting_s or 0.0) >= NOTED_SHARE * steady.duration_s
