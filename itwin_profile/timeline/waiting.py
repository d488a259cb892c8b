"""When a GPU waited: it read as busy, but drew about its idle power. docs/sensors.md has the method."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from itwin_profile.recording.events import Event
from itwin_profile.recording.profile import MIN_BUSY_SHARE, DeviceProfile, PowerLevels, SensorTraits

Array = NDArray[Any]

_MIN_POWER_W = 1.0  # Anything else is no reading of a GPU.
_MAX_POWER_W = 1e5
_SHARPNESS = 4  # A row that is only a little below the working power may just have had lighter kernels.


def power_profile(profile: Event, number: int, rows: Mapping[str, Array], reading_s: Array) -> DeviceProfile:
    """What the sampler had learnt of a GPU, with the power levels of the rows that came after that.

    Under DCGM the sampler keeps no levels, and all come from the rows.
    """
    recorded = DeviceProfile.from_profile(profile, number)
    if recorded and recorded.power.lowest_W is not None:
        is_later = rows["elapsed_s"] - rows["duration_s"] >= profile.get("elapsed_s", np.inf)
        _add_rows(recorded.power, rows["utilization_percent"][is_later], rows["power_W"][is_later], reading_s[is_later])
        return recorded

    levels = PowerLevels(profile.get("lowest_power_W", {}).get(str(number)), _idle_W(rows))
    _add_rows(levels, rows["utilization_percent"], rows["power_W"], reading_s)
    return DeviceProfile(levels, recorded.sensors if recorded else SensorTraits())


def waiting_shares(waiting_s: float, levels: PowerLevels, rows: Mapping[str, Array]) -> Array:
    """Spread `waiting_s` over the busy rows, by how far each one's mean power is below the working power."""
    if not waiting_s:
        return np.broadcast_to(0.0, rows["duration_s"].shape)
    busy = rows["utilization_percent"] / 100
    swing_W = max(levels.working_W - (levels.mean_W_of_lowest(waiting_s) or 0.0), 1.0)
    # A row's power lies between the working and the waiting power, in proportion to its time at each.
    not_working = np.nan_to_num((levels.working_W - rows["power_W"]) / swing_W)
    idle = np.nan_to_num(1 - busy)
    max_shares = np.where(busy >= MIN_BUSY_SHARE / 2, np.clip(not_working - idle, 0, 1), 0)
    weights = max_shares**_SHARPNESS
    scale = waiting_s / max(float(weights @ rows["duration_s"]), 1e-9)
    return np.asarray(np.minimum(max_shares, scale * weights))


def _idle_W(rows: Mapping[str, Array]) -> float | None:
    """Rows are long, so only one that follows an idle row is sure to be idle throughout."""
    percents, is_read = rows["utilization_percent"], rows["power_W"] >= _MIN_POWER_W
    has_worked = np.logical_or.accumulate((percents >= 100 * MIN_BUSY_SHARE) & is_read)
    is_idle = (percents == 0) & (np.r_[1, percents[:-1]] == 0) & has_worked & is_read
    return float(np.median(rows["power_W"][is_idle])) if is_idle.any() else None


def _add_rows(levels: PowerLevels, percents: Array, powers_W: Array, seconds: Array) -> None:
    is_busy = (percents >= 100 * MIN_BUSY_SHARE) & (powers_W >= _MIN_POWER_W)
    whole_W = np.minimum(powers_W[is_busy], _MAX_POWER_W).round().astype(int)
    total_s = np.bincount(whole_W, seconds[is_busy])
    busy_s = np.bincount(whole_W, seconds[is_busy] * (percents[is_busy] / 100))
    for power_W in np.flatnonzero(total_s):
        levels.add(float(power_W), float(busy_s[power_W] / total_s[power_W]), float(total_s[power_W]))
