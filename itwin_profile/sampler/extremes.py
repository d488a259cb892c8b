"""An interval's mean, minimum and maximum, for `on_collect`."""

from itwin_profile.delivery.points import combine, is_cumulative
from itwin_profile.recording.samples import Row
from itwin_profile.sampler.gauge import Gauge


def interval_statistics(rows: list[Row], gauges: list[Gauge], origin: float) -> dict[str, float]:
    """Power and utilisation take their extremes from every reading; the rest are read once an interval."""
    by_number = {gauge.number: gauge for gauge in gauges}
    lows, highs = [], []
    for row in rows:
        powers, percents = [row.power_W], [row.utilization_percent]
        if gauge := by_number.get(row.device):
            with gauge.lock:
                points = gauge.utilization.between(origin + row.elapsed_s - row.duration_s, origin + row.elapsed_s)
            powers += [point.power_W for point in points if point.power_W is not None]
            percents += [100 * point.busy_share for point in points]
        lows.append(row._replace(power_W=min(powers), utilization_percent=min(percents)))
        highs.append(row._replace(power_W=max(powers), utilization_percent=max(percents)))
    return {
        key if is_cumulative(key) else f"{key}/{statistic}": value
        for statistic, interval in (("mean", rows), ("min", lows), ("max", highs))
        for key, value in combine([interval]).items()
    }
