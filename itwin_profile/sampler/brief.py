"""One rank's figures for one call, in the line that is printed as the call ends."""

from itwin_profile.common.units import format_duration, format_energy, format_percent, mean
from itwin_profile.recording.samples import FULL_COVERAGE, Row, energy_method, or_none
from itwin_profile.sampler.cuts import Edge
from itwin_profile.sampler.devices.history import DeviceHistory, cut_all
from itwin_profile.timeline.usage import Usage, add_up, between

_MIN_WAITING_SHARE = 0.05  # Less is within what light kernels would explain.


class Brief:
    """It subtracts the cuts at the call's ends, as the summary will, so that the trainer need not load NumPy."""

    def __init__(self, origin: float, earlier_rows: list[Row]) -> None:
        """`earlier_rows` are the last of a sampler that this one replaces."""
        self._origin, self._earlier_rows = origin, earlier_rows
        self._start: Edge | None = None

    def settle(self, histories: list[DeviceHistory], until: float) -> None:
        """Cut at the call's start, each GPU as soon as it can be."""
        if self._start is not None:
            self._start.refresh([history for history in histories if history.number not in self._start.cuts])
        elif self._origin <= until:
            self._start = Edge(self._origin, histories)

    def text(self, histories: list[DeviceHistory], last_rows: list[Row]) -> str:
        """Each figure has its coverage where that is partial."""
        duration_s = last_rows[0].elapsed_s
        parts = [format_duration(duration_s)]
        energies_J = {row.device: row.energy_J for row in last_rows if or_none(row.energy_J) is not None}
        if self._earlier_rows:  # This sampler has no cut from the call's start, and so no coverage.
            if energies_J:
                has_counter = any(or_none(row.counter_J) is not None for row in self._earlier_rows)
                how = energy_method(covered_s=1.0, integrated_s=0.0 if has_counter else 1.0)
                parts.append(f"{format_energy(sum(energies_J.values()))} of GPU energy ({how}, perhaps with a gap)")
            return ", ".join([*parts, "with a restart of the sampler"])
        if metered := [history for history in histories if history.number in energies_J]:
            usage = self._usage(metered, duration_s)
            how = energy_method(usage.energy_covered_s, usage.integrated_s)
            if usage.energy_coverage < FULL_COVERAGE:
                how += f", covering {usage.energy_coverage:.0%} of the call"
            parts.append(f"{format_energy(sum(energies_J.values()))} of GPU energy ({how})")

        usage = self._usage(histories, duration_s)
        if usage.busy_percent is not None:
            parts.append(f"{format_percent(usage.busy_percent)} utilisation")
            if usage.busy_coverage < FULL_COVERAGE:
                parts[-1] += f" (covering {usage.busy_coverage:.0%})"

        waits_s = [history.power.levels.waiting_s(history.default_power_limit_W) or 0.0 for history in histories]
        if waits_s and mean(waits_s) >= _MIN_WAITING_SHARE * duration_s:
            parts.append(f"{format_duration(mean(waits_s))} of it waiting at idle power")
        return ", ".join(parts)

    def _usage(self, histories: list[DeviceHistory], duration_s: float) -> Usage:
        assert self._start is not None
        starts, ends = self._start.refresh(histories), cut_all(histories, self._origin + duration_s)
        usages = []
        for number, end in ends.items():
            # A whole call has no neighbour that a slow sensor could mix it up with.
            end = end._replace(shortest_energy_s=0.0, shortest_busy_s=0.0)
            usages.append(between(starts[number], end, duration_s))
        return add_up(usages)
