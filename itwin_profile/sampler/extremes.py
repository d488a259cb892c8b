"""An interval's mean, minimum and maximum, for `on_collect`."""

from itwin_profile.delivery.points import combine, is_cumulative
from itwin_profile.recording.samples import Row
from itwin_profile.sampler.devices.history import DeviceHistory


def interval_statistics(rows: list[Row], histories: list[DeviceHistory], origin: float) -> dict[str, float]:
    """Power and utilisation take their extremes from every reading; the rest are read once an interval."""
    by_number = {history.number: history for history in histories}
    lows, highs = [], []
    for row in rows:
        powers, percents = [row.power_W], [row.utilization_percent]
        if history := by_number.get(row.device):
            with history.lock:
                span = (origin + row.elapsed_s - row.duration_s, origin + row.elapsed_s)
                powers += [point.power_W for point in history.power.between(*span)]
                percents += [100 * point.busy_share for point in history.utilization.between(*span)]
        lows.append(row._replace(power_W=min(powers), utilization_percent=min(percents)))
        highs.append(row._replace(power_W=max(powers), utilization_percent=max(percents)))
    return {
        key if is_cumulative(key) else f"{key}/{statistic}": value
        for statistic, interval in (("mean", rows), ("min", lows), ("max", highs))
        for key, value in combine([interval]).items()
    }
