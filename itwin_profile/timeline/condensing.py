"""Merges rows into longer ones, so that a call of any length fits in memory."""

import numpy as np

from itwin_profile.recording.metrics import METRICS
from itwin_profile.recording.samples import Flag
from itwin_profile.timeline.traces import Array

_SUMMED = ("duration_s", "covered_s", "integrated_s")
_PEAKS = [metric.column for metric in METRICS if metric.over_time == "peak"]
_MEANS = [metric.column for metric in METRICS if metric.over_time == "mean"]


def condense(rows: Array, cell_s: float) -> Array:
    """One row for each device in each `cell_s`. Energy and coverage stay exact; shorter peaks and gaps blur.

    Columns that are not listed above keep their last value in the cell.
    """
    if not len(rows):
        return rows
    # The warm-up keeps cells of its own, since it stays out of the mean utilisation.
    cells = 2 * np.ceil(rows["elapsed_s"] / cell_s - 1e-9) - ((rows["flags"] & int(Flag.WARMUP)) != 0)
    order = np.lexsort((rows["device"], cells))
    cells, devices = cells[order], rows["device"][order]
    firsts = np.flatnonzero(np.r_[True, (np.diff(cells) != 0) | (np.diff(devices) != 0)])
    merged = rows[order[np.r_[firsts[1:], len(order)] - 1]]
    seconds = rows["duration_s"][order].astype(float)
    for column in _SUMMED:
        merged[column] = np.add.reduceat(rows[column][order], firsts, dtype=float)
    for column in _PEAKS:
        merged[column] = np.fmax.reduceat(rows[column][order], firsts)
    for column in _MEANS:
        values = rows[column][order]
        is_known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            weighted = np.add.reduceat(np.where(is_known, values * seconds, 0.0), firsts)
            merged[column] = weighted / np.add.reduceat(is_known * seconds, firsts)
    ends_interval = np.r_[np.diff(cells[firsts]) != 0, True]
    flags = merged["flags"] | int(Flag.LAST_DEVICE)
    merged["flags"] = np.where(ends_interval, flags, flags ^ int(Flag.LAST_DEVICE))
    return np.asarray(merged)
