"""Long series made small enough to draw."""

import numpy as np

from itwin_profile.timeline.curves import thin


def test_thinning_keeps_the_peaks_and_the_gaps():
    values = np.full(100_000, 300.0)
    values[12_345], values[54_321], values[70_000:71_000] = 700, 20, np.nan
    times, kept = thin(np.arange(len(values)), values, 500)
    assert len(kept) <= 500
    assert (times[np.nanargmax(kept)], times[np.nanargmin(kept)], np.isnan(kept).any()) == (12_345, 54_321, True)
