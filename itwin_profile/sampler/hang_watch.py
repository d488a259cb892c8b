"""Warns once of a job whose ranks all stand still, and takes that back if it goes on. The lowest live rank speaks."""

from pathlib import Path
from typing import NamedTuple

from itwin_profile.analysis.hangs import blamed_stack, describe_hang, describe_progress, find_culprits
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import Rank
from itwin_profile.common.units import format_duration
from itwin_profile.loggers.entries import Tags
from itwin_profile.recording.endings import Stillness
from itwin_profile.recording.events import OUTSIDE, read_last
from itwin_profile.recording.layout import find_streams
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.recording.reader import Stream, open_stream
from itwin_profile.sampler.event_log import EventLog

HANG_TAG = "job_hang"
_CHECK_PERIOD_S = 2.0
_CHECK_PERIOD_PER_RANK_S = 0.02
_UNSEEN_RANKS_FACTOR = 7  # Ranks on other disks may be evaluating. By default this is half of NCCL's timeout.
_SHOWN_FRAMES = 8


class _Peers(NamedTuple):
    """The ranks that this disk shows."""

    still: dict[int, Stillness]
    gone: list[int]


class HangWatch:
    """It reads the other ranks' recordings, and only once its own rank has stood still for too long."""

    def __init__(self, job_folder: Path, rank: Rank, unix_origin: float, event_log: EventLog) -> None:
        self._folder, self._rank, self._unix_origin, self._event_log = job_folder, rank, unix_origin, event_log
        self._announced: dict[str, object] | None = None  # its `stall` event
        self._announced_for: Stillness | None = None
        self._check_due_s = 0.0

    def check(self, own: Stillness | None, elapsed_s: float) -> None:
        if self._announced is not None:
            if own is not self._announced_for:
                self._take_back(elapsed_s)
            return
        if own is None or elapsed_s < max(own.start_s + own.limit_s, self._check_due_s):
            return
        self._check_due_s = elapsed_s + max(_CHECK_PERIOD_S, _CHECK_PERIOD_PER_RANK_S * self._rank.world_size)
        with suppress_and_log("cannot read the other ranks' recordings"):
            if (peers := self._still_peers(own, elapsed_s)) is None:
                return
            sees_all = len(peers.still) + len(peers.gone) == self._rank.world_size
            has_cause = not own.waits_for_ranks or find_culprits(*peers)
            if sees_all or has_cause or elapsed_s - own.start_s >= _UNSEEN_RANKS_FACTOR * own.limit_s:
                self._announce(own, peers, elapsed_s)

    def _still_peers(self, own: Stillness, elapsed_s: float) -> _Peers | None:
        """None if a lower rank lives, or any rank may still be at work."""
        peers = _Peers({self._rank.global_rank: own}, [])
        for number in range(self._rank.world_size):
            if number == self._rank.global_rank or (stream := self._stream_of(number)) is None:
                continue
            if not stream.is_live:
                peers.gone.append(number)
                continue
            event = read_last(stream.files.events, "still", b'"event":"still"')
            if number < self._rank.global_rank or event is None or event.get("end_s") is not None:
                return None
            peers.still[number] = still = from_known_keys(Stillness, event)
            if self._unix_origin + elapsed_s < stream.start.unix_time + still.start_s + still.limit_s:
                return None
        return peers

    def _stream_of(self, rank: int) -> Stream | None:
        """The newest. A rank's folder may also have launchers, and a trainer's own log."""
        for stream in filter(None, map(open_stream, reversed(find_streams(self._folder, rank)))):
            start = stream.start
            if (
                start.kind == "measurement"
                and start.strategy != OUTSIDE
                and start.rank.world_size == self._rank.world_size
            ):
                return stream
        return None

    def _announce(self, own: Stillness, peers: _Peers, elapsed_s: float) -> None:
        seconds = elapsed_s - own.start_s
        culprit = next(iter(find_culprits(*peers) if self._rank.world_size > 1 else peers.still), None)
        shown = peers.still.get(culprit, own) if culprit is not None else own
        when, stack = describe_progress(peers.still), blamed_stack(shown)
        text = f"The job seems to hang {when}: nothing has moved for {format_duration(seconds)}. "
        text += describe_hang(*peers, self._rank.world_size)
        self._announced_for = own
        self._announced = {"start_s": own.start_s, "energy_J": None, "rank": culprit, "stack": stack}
        self._announced.update(location=shown.location, source=shown.source)
        self._event_log.event("stall", **self._announced, seconds=seconds, ended=False)
        self._event_log.log(Tags({HANG_TAG: text}, on_job_too=True))
        self._event_log.warn(f"stalled? {text}" + "".join(f"\n    {frame}" for frame in stack[-_SHOWN_FRAMES:]))

    def _take_back(self, elapsed_s: float) -> None:
        assert self._announced is not None and self._announced_for is not None
        seconds = elapsed_s - self._announced_for.start_s
        text = f"The job has moved again after {format_duration(seconds)}, so that was a pause and no hang."
        self._event_log.event("stall", **self._announced, seconds=seconds, ended=True)
        self._event_log.log(Tags({HANG_TAG: text}, on_job_too=True))
        self._event_log.warn(text)
        self._announced = self._announced_for = None
