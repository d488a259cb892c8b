"""The usage of a job's GPUs in any span, with each GPU and each power sensor counted once.

Several streams may have read one GPU at one time: ranks that share it, or a launcher and its ranks.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from itwin_profile.common.arithmetic import grouped
from itwin_profile.timeline.calls import Call
from itwin_profile.timeline.traces import Trace
from itwin_profile.timeline.usage import Usage, add_up

_SAME_INSTANT_S = 1e-6  # A Unix time is no finer as a float.
# On a crowded machine, a call's first and last readings miss its ends by tenths of a second. What the call gains or
# loses by that, its neighbour's count makes up for. A larger difference is a fault of the counter.
_MAX_SEAM_S = 1.0


class Span(NamedTuple):
    """A part of one call. Its times count from the start of that call."""

    call: Call
    start_s: float
    end_s: float

    @classmethod
    def of_call(cls, call: Call) -> "Span":
        return cls(call, 0.0, call.duration_s)

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class Piece(NamedTuple):
    """A part of one trace."""

    trace: Trace
    start_s: float
    end_s: float
    is_helper: bool
    counted_J: float | None = None  # what the GPU's counter gained meanwhile, if its neighbours' ends show that

    def usage(self) -> Usage:
        """The counter's figure is exact where the rows can only be divided, so it counts if they allow it."""
        usage = self.trace.usage(self.start_s, self.end_s)
        if self.counted_J is None:
            return usage
        least_J, most_J = usage.energy_range_J(self.trace.max_power_W)
        slack_J = _MAX_SEAM_S * self.trace.max_power_W
        if not least_J - slack_J <= self.counted_J <= most_J + slack_J:
            return usage
        return usage._replace(energy_J=max(self.counted_J, 0.0), energy_covered_s=usage.sensor_s, error_J=0.0)


def usage(spans: Iterable[Span], measure: Callable[[Piece], Usage] = Piece.usage) -> Usage:
    """What the GPUs did in these spans together. `measure` is for a caller that has a piece's usage in tallies."""
    pieces = gpu_pieces(spans)
    by_gpu, by_sensor = once_per_gpu(pieces), once_per_sensor(pieces)
    measured = {piece: measure(piece) for piece in {*by_gpu, *by_sensor}}
    busy = [measured[piece].without_energy() for piece in by_gpu]
    energy = [measured[piece].energy_alone() for piece in by_sensor]
    return add_up([*busy, *energy])


def whole(calls: Iterable[Call]) -> list[Span]:
    return [Span.of_call(call) for call in calls]


def duration_s(calls: Iterable[Call]) -> float:
    """The time during which at least one of the calls ran."""
    return sum(piece.end_s - piece.start_s for piece in _once(_host_pieces(calls), lambda trace: None))


def cpu_energy_J(calls: Iterable[Call]) -> list[float | None]:
    """The parts of the CPUs' energy. Every process on a machine reads the same counters."""
    pieces = _once(_host_pieces(calls), lambda trace: trace.stream.start.host)
    return [piece.trace.gain("cpu_energy_J", piece.start_s, piece.end_s) for piece in pieces]


def node_energy_J(calls: Iterable[Call]) -> float | None:
    """None unless every node tells it. A call that only partly adds to the others' time counts for that part."""
    energy_J = 0.0
    for piece in _once(_host_pieces(calls), lambda trace: trace.stream.start.host):
        if (node := piece.trace.stream.profile.get("node")) is None:
            return None
        energy_J += node["energy_J"] * (piece.end_s - piece.start_s) / piece.trace.duration_s
    return energy_J or None


def gpu_pieces(spans: Iterable[Span]) -> list[Piece]:
    return [
        Piece(trace, span.start_s, span.end_s, span.call.rank is None) for span in spans for trace in span.call.gpus
    ]


def once_per_gpu(pieces: Iterable[Piece]) -> list[Piece]:
    return _once(pieces, lambda trace: trace.uuid)


def once_per_sensor(pieces: Iterable[Piece]) -> list[Piece]:
    kept = _once(pieces, lambda trace: trace.sensor_uuid, lacks_readings=lambda trace: not trace.has_energy)
    return [piece for own in grouped(kept, lambda piece: piece.trace.sensor_uuid).values() for piece in _counted(own)]


def _counted(pieces: list[Piece]) -> list[Piece]:
    """Of one sensor. A piece that was trimmed at another call's end takes the counter's reading there."""
    counters_J = {}  # by Unix time, in milliseconds
    for trace in {piece.trace for piece in pieces}:
        for at_s, counter_J in zip((0.0, trace.duration_s), trace.counter_ends_J or (), strict=False):
            counters_J[round(1e3 * (trace.start + at_s))] = counter_J

    def with_counter(piece: Piece) -> Piece:
        start_J, end_J = (
            counters_J.get(round(1e3 * (piece.trace.start + at_s))) for at_s in (piece.start_s, piece.end_s)
        )
        is_trimmed = (piece.start_s, piece.end_s) != (0.0, piece.trace.duration_s)
        if start_J is None or end_J is None or not is_trimmed or piece.trace.counter_ends_J is None:
            return piece
        return piece._replace(counted_J=end_J - start_J)

    return list(map(with_counter, pieces))


def _host_pieces(calls: Iterable[Call]) -> list[Piece]:
    return [Piece(call.host, 0.0, call.duration_s, call.rank is None) for call in calls]


def _once(
    pieces: Iterable[Piece],
    subject: Callable[[Trace], Hashable],
    lacks_readings: Callable[[Trace], bool] = lambda trace: False,
) -> list[Piece]:
    """Trim the pieces, so that no two show one subject at one time. Ranks, full traces and earlier ones go first."""

    def precedence(piece: Piece) -> tuple[bool, bool, bool, float]:
        return lacks_readings(piece.trace), piece.is_helper, piece.trace.has_gaps, piece.trace.start + piece.start_s

    kept = []
    for same in grouped(pieces, lambda piece: subject(piece.trace)).values():
        taken: list[tuple[float, float]] = []  # in Unix time, in order
        for piece in sorted(same, key=precedence):
            for part in list(_untaken_parts(piece, taken)):
                insort(taken, (part.trace.start + part.start_s, part.trace.start + part.end_s))
                kept.append(part)
    return kept


def _untaken_parts(piece: Piece, taken: list[tuple[float, float]]) -> Iterator[Piece]:
    """An end that is not trimmed keeps its exact value, by which its cut is found."""
    origin, start_s = piece.trace.start, piece.start_s
    first = bisect_left(taken, origin + start_s + _SAME_INSTANT_S, key=lambda span: span[1])
    last = bisect_left(taken, origin + piece.end_s - _SAME_INSTANT_S, key=lambda span: span[0])
    for taken_from, taken_until in taken[first:last]:
        if taken_from - origin > start_s + _SAME_INSTANT_S:
            yield piece._replace(start_s=start_s, end_s=taken_from - origin)
        start_s = taken_until - origin
    if piece.end_s > start_s + _SAME_INSTANT_S:
        yield piece._replace(start_s=start_s)
