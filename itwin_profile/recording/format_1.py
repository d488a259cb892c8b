"""The adapter for format 1. It kept running totals, which this turns into today's cuts and tallies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from itwin_profile.recording.cuts import Cut, cut_event
from itwin_profile.recording.events import Event
from itwin_profile.recording.tallies import AMOUNTS, LINE, PHASE, PHASE_USAGE, PROGRESS, STEADY, Series, Tally

_LINE_AMOUNTS = ("seconds", "idle_s", "mixed_s", "mixed_idle_s")
_MIN_POWER_SWING = 1.2  # With less between the lowest and the highest line, power tells nothing of idleness.

_Totals = dict[Series, Sequence[float]]


class UpgradedProfile(NamedTuple):
    """What a stream's profiles held, in the places where format 2 has it."""

    profile: Event
    events: list[Event]
    tallies: list[Tally]


def upgrade_event(event: Event) -> list[Event]:
    """The event, after the cuts that it held."""
    if "usage" not in event:
        return [event]
    if event["event"] == "epoch":
        return [*_cuts_around(event["start_s"], event["start_s"] + event["seconds"], event["usage"]), event]
    if event["event"] == "run":
        return [cut_event(event["elapsed_s"], event.get("sampler", 0), _cuts(event["usage"])), event]
    return [event]


def upgrade_profiles(profiles: list[Event]) -> UpgradedProfile:
    """`profiles` are in order. The last has the totals, and earlier ones only show when the phases ran."""
    last = profiles[-1]
    steps = last.get("step_record", {})
    first_steps, marks = steps.get("first", []), steps.get("marks", [])

    totals = [(profile.get("elapsed_s", 0.0), _phase_totals(profile)) for profile in profiles]
    totals += _line_totals(last, first_steps, marks)
    totals += [(at, {(STEADY,): counts}) for at, *counts in marks]
    progress = [last.get(name, 0) for name in ("steps", "samples", "tokens")]
    totals.append((marks[-1][0] if marks else last.get("elapsed_s", 0.0), {(PROGRESS,): progress}))
    names, tallies = _differences(totals)

    events: list[Event] = [{"event": "tally", "number": number, "name": name} for name, number in names.items()]
    events.append({"event": "first_steps", "marks": first_steps})
    if first_steps and marks:
        events += _cuts_around(first_steps[-1][0], marks[-1][0], steps.get("usage", {}))
    return UpgradedProfile({**last, "idleness_by_power": _idleness_by_power(last)}, events, tallies)


def _cuts(usage: Mapping[str, list[float]]) -> dict[int, Cut]:
    return {int(number): Cut(*figures) for number, figures in usage.items()}


def _cuts_around(start_s: float, end_s: float, usage: Mapping[str, list[float]]) -> list[Event]:
    """Two cuts whose difference is `usage`. They compare with no others."""
    sampler, ends = f"span from {start_s}", _cuts(usage)
    return [cut_event(start_s, sampler, dict.fromkeys(ends, Cut())), cut_event(end_s, sampler, ends)]


def _phase_totals(profile: Event) -> _Totals:
    totals: _Totals = {}
    for phase in profile.get("phases", []):
        totals[(PHASE, *phase["path"])] = (phase["count"], phase["seconds"])
        for number, usage in phase["usage"].items():
            totals[(PHASE_USAGE, number, *phase["path"])] = usage
    return totals


def _line_totals(
    profile: Event, first_steps: list[list[float]], marks: list[list[float]]
) -> Iterator[tuple[float, _Totals]]:
    """The time at each line: until the first step, until the steady state, until the last step, and in all."""
    stages, whole = profile.get("stage_sites", {}), _lines(profile.get("sites", []))
    if first_steps and "until_first_step" in stages:
        yield first_steps[0][0], _lines(stages["until_first_step"])
    if first_steps and "until_steady" in stages:
        yield first_steps[-1][0], _lines(stages["until_steady"])
    if marks:
        until_last_step = dict(whole)
        for line, tail in _lines(stages.get("after_steps", [])).items():
            pairs = zip(whole.get(line, tail), tail, strict=True)
            until_last_step[line] = [max(amount - part, 0.0) for amount, part in pairs]
        yield marks[-1][0], until_last_step
    yield profile.get("elapsed_s", 0.0), whole


def _lines(sites: list[dict[str, Any]]) -> _Totals:
    return {(LINE, *entry["site"]): [entry["totals"].get(name, 0.0) for name in _LINE_AMOUNTS] for entry in sites}


def _differences(totals: list[tuple[float, _Totals]]) -> tuple[dict[Series, int], list[Tally]]:
    """Numbers the series, and gives what each has gained from one total to the next."""
    numbers: dict[Series, int] = {}
    latest: _Totals = {}
    tallies = []
    previous_s = 0.0
    for elapsed_s, by_series in totals:
        for name, amounts in by_series.items():
            if name not in numbers:
                numbers[name], latest[name] = len(numbers), [0.0] * AMOUNTS
                tallies.append(Tally(min(previous_s, elapsed_s), numbers[name], tuple(latest[name])))
            padded = [*amounts, *[0.0] * (AMOUNTS - len(amounts))]
            gained = tuple(now - before for now, before in zip(padded, latest[name], strict=True))
            tallies.append(Tally(elapsed_s, numbers[name], gained))
            latest[name] = padded
        previous_s = elapsed_s
    return numbers, tallies


def _idleness_by_power(profile: Event) -> dict[tuple[str, ...], tuple[float, int]] | None:
    """The first release had no excerpts. It kept the mean power at each line, and the number of readings."""
    if (power_range_W := profile.get("mixed_power_range_W")) is None:
        return None
    low_W, high_W = power_range_W or (0.0, 0.0)
    if high_W <= low_W or high_W < _MIN_POWER_SWING * low_W:
        return {}
    idleness = {}
    for entry in profile.get("sites", []):
        if readings := entry["totals"].get("power_readings"):
            mean_W = entry["totals"].get("power_sum_W", 0.0) / readings
            idleness[tuple(entry["site"])] = ((high_W - mean_W) / (high_W - low_W), readings)
    return idleness
