"""Notices when steps stop while the GPU spins, as it does in a collective that waits for a dead rank."""

from itwin_profile.recording.cuts import Cuts
from itwin_profile.recording.lines import CodeLocation
from itwin_profile.recording.steps import Basis
from itwin_profile.sampler.devices.history import DeviceHistory, cut_all
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import Update
from itwin_profile.timeline.usage import Usage, add_up, between

_USUAL_PAUSES = 3  # A stall is this many times longer than any pause so far.
_BUSY_SHARE = 0.9


class StallDetector:
    """Records a stall, with its stack, and warns of it."""

    def __init__(self, origin: float, timeout_s: float, event_log: EventLog) -> None:
        self._origin, self._timeout_s, self._event_log = origin, timeout_s, event_log
        self._last_step_at = self._longest_pause_s = self._waiting_then_s = 0.0
        self._marks: tuple[int, int] = (0, 0)  # steps, and batches and ended phases: signs of life
        self._site: CodeLocation | None = None
        self._still_since = origin
        self._cuts_then: Cuts = {}
        self._stack: list[str] | None = None  # set while stalled

    def observe(self, update: Update, histories: list[DeviceHistory]) -> None:
        progress = update.progress
        marks = (progress.steps, progress.batches + sum(count for count, _ in progress.tallies.values()))
        sites = {sample.site for sample in update.stack_samples}
        has_moved = marks != self._marks or bool(sites - {self._site})
        if self._stack is not None and (has_moved or update.outcome):
            self._record(update.at, histories, has_ended=True)
            self._stack = None
        elif progress.last_step_at > self._last_step_at > 0:
            steps = max(progress.steps - self._marks[0], 1)
            self._longest_pause_s = max(self._longest_pause_s, (progress.last_step_at - self._last_step_at) / steps)
        self._last_step_at, self._marks = progress.last_step_at, marks
        if has_moved:
            self._site = update.stack_samples[-1].site if update.stack_samples else None
            self._still_since = update.at
            self._waiting_then_s = _waiting_s(histories) if progress.record.basis != Basis.MARK else 0.0
            self._cuts_then = cut_all(histories, update.at) if progress.steps else {}
        elif self._stack is None and not update.outcome and self._is_stalled(update, histories):
            self._stack = update.stack
            seconds = self._record(update.at, histories, has_ended=False)
            where = "".join(f"\n    {line}" for line in update.stack[-8:])
            self._event_log.warn(
                f"stalled? No step for {seconds:.0f} s while the GPU is busy. The training thread is at:{where}"
            )

    def _is_stalled(self, update: Update, histories: list[DeviceHistory]) -> bool:
        still_s = update.at - self._still_since
        if update.progress.steps < 2 or still_s < max(self._timeout_s, _USUAL_PAUSES * self._longest_pause_s):
            return False
        if not (self._site and self._site.activity == "collective"):
            # A loop that marks nothing may be validating, unless its GPU draws no more than one that waits.
            if (
                update.progress.record.basis != Basis.MARK
                and _waiting_s(histories) - self._waiting_then_s < still_s / 2
            ):
                return False
            # Validation makes no steps either. It is stalled only once it takes far longer than it used to.
            for span in update.progress.running:
                count, seconds = update.progress.tallies.get(span.path, (0, 0.0))
                if span.steps == 0 and (count == 0 or still_s < _USUAL_PAUSES * seconds / count):
                    return False
        usage = self._usage_since(update.at, histories)
        return usage.busy_covered_s > still_s / 2 and usage.busy_s >= _BUSY_SHARE * usage.busy_covered_s

    def _usage_since(self, now: float, histories: list[DeviceHistory]) -> Usage:
        cuts, seconds = cut_all(histories, now), now - self._still_since
        return add_up(
            between(then, cuts[number], seconds) for number, then in self._cuts_then.items() if number in cuts
        )

    def _record(self, now: float, histories: list[DeviceHistory], has_ended: bool) -> float:
        seconds, usage = now - self._still_since, self._usage_since(now, histories)
        self._event_log.event(
            "stall",
            start_s=self._still_since - self._origin,
            seconds=seconds,
            ended=has_ended,
            energy_J=usage.energy_J if usage.energy_covered_s else None,
            location=self._site.location if self._site else None,
            stack=self._stack,
        )
        return seconds


def _waiting_s(histories: list[DeviceHistory]) -> float:
    return max(
        (history.power.levels.waiting_s(history.default_power_limit_W) or 0.0 for history in histories), default=0.0
    )
