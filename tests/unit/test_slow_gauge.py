"""Rows and phases from GPUs that report every 30 s."""

from itwin_profile.backends.base import Reading, Status
from itwin_profile.backends.host import HostReading
from itwin_profile.sampler.dcgm.history import DCGMHistory
from itwin_profile.sampler.devices.rows import RowMaker


def slow_gauge(number, times, delay_s=1.0):
    gauge = DCGMHistory(number, lambda kind, message: None)
    for at in times:
        gauge.add_update(at, Reading(280.0 * at, 280.0, 50.0), Status(), at + delay_s)
    return gauge


def test_a_row_never_sums_only_some_of_the_gpus_that_are_well():
    gauges = [slow_gauge(0, range(1000, 1300, 30)), slow_gauge(1, range(1012, 1150, 30))]
    maker, host = RowMaker(1000.0, []), HostReading(None, None, None)
    intervals = {end: maker.make(gauges, host, end - 1, end, -1, 0) for end in range(1, 300)}
    powers = {end: [row.power_W == 280 for row in rows] for end, rows in intervals.items()}
    assert [end for end, known in powers.items() if all(known)] == [42, 72, 102, 132]
    assert [row.age_s for row in intervals[42]] == [12, 0]
    assert [end for end, known in powers.items() if any(known) and not all(known)] == [223, 240, 270]


def test_phases_get_only_energy_that_came_in_time():
    assert slow_gauge(0, [0, 30, 60, 400, 430]).cut(440)[:4] == (280 * 90, 90, 0, 0)
    assert slow_gauge(0, [0, 30, 60], delay_s=200).cut(300).energy_covered_s == 0
