"""Decides when to read each sensor of one GPU, from what its readings have shown. docs/sensors.md has the method.

Nothing here reads a driver or a clock, so recorded readings can be replayed through it.
"""

import math
from collections import deque
from typing import NamedTuple

from itwin_profile.backends.base import Sensor
from itwin_profile.recording.profile import SensorTraits
from itwin_profile.sampler.devices.counter_check import MEAN_WINDOW_S, CounterCheck, InstantPowerCheck
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.power import PowerPoint
from itwin_profile.sampler.devices.update_clock import MAX_PERIOD_S, UpdateClock
from itwin_profile.sampler.devices.utilization import DEFAULT_PERIOD_S

READ_PERIOD_S = 0.1
INSTANT_WINDOW_S = 0.1  # the longest that an instantaneous reading averages over
_GENTLE_PERIOD_S = 1.0
_MAX_COUNTER_PERIOD_S = 3.0
_MAX_COUNTER_LOSS = 0.01
_CPU_BUDGET = 0.005  # of a core, for each sensor
_MAX_READ_S = 0.25  # A read that took longer was interrupted, and nobody knows when its value was taken.
_MAX_PAUSE_S = 1.3
_AFTER_UPDATE_S = 0.004
_RETRY_INSTANT_S = 60.0
_QUIET_POWER_S = 0.25
_COUNTER_SEARCH_S = 0.5
_COUNTER_SEARCH_STEP_S = 0.018
_MAX_HOLD_S = 2.5
_MAX_BATCH_S = 0.95


class RawReading(NamedTuple):
    """One read of one sensor. The value is None if it failed."""

    sensor: Sensor
    at: float
    seconds: float
    value: float | None


class _ReadLog:
    """The last read of one sensor, and what its reads cost."""

    def __init__(self) -> None:
        self.at, self.changed_at = -math.inf, -math.inf
        self.value: float | None = None
        self._durations_s: deque[float] = deque(maxlen=8)
        self.cost_s: float | None = None  # the quickest of the recent reads: a busy machine makes any of them slow
        self.affordable_period_s = 0.0
        self.is_cheap = True

    def add(self, reading: RawReading, clock: UpdateClock | None) -> None:
        if self.value is not None and reading.value is not None:
            self.changed_at = reading.at if reading.value != self.value else self.changed_at
            if clock:
                clock.observe(self.at, reading.at + reading.seconds, reading.value != self.value)
        self.at, self.value = reading.at, reading.value
        self._durations_s.append(reading.seconds)
        self.cost_s = min(self._durations_s)
        self.affordable_period_s = min(self.cost_s / _CPU_BUDGET, _GENTLE_PERIOD_S)
        self.is_cheap = self.affordable_period_s <= READ_PERIOD_S


class _EnergyReadings(NamedTuple):
    """The sensors that update together, as one pass read them."""

    read_at: float
    values: dict[Sensor, float | None]


class _Utilization(NamedTuple):
    """A reading of utilisation that has not been dated yet."""

    read_at: float
    percent: float
    changed_at: float | None  # about when, if it differs from the one before


class SensorSchedule:
    """Plans the reads of one GPU, and puts their values into its history with the times at which they were made.

    Power and utilisation are harmless to read. The counter is read once a second, and instant power not at all,
    until they have proved cheap and `CounterCheck` sees no harm. With `reads_power` false, another schedule has the
    power sensor that two GPUs share.
    """

    def __init__(self, history: DeviceHistory, reads_power: bool = True) -> None:
        self._history, self._reads_power = history, reads_power
        self._logs = {sensor: _ReadLog() for sensor in Sensor}
        self._power_clock, self._utilization_clock = UpdateClock(search_s=1.2), UpdateClock(search_s=4.0)
        self._check, self._instant_check = CounterCheck(), InstantPowerCheck()
        self._began_at: float | None = None
        self._read_at = -math.inf
        self._held: list[_EnergyReadings] | None = []  # until they can be dated, and the counter has been checked
        self._undated: list[_Utilization] = []
        self._marks: list[float] = []
        self._is_counter_used = True
        self._traits_due = -math.inf
        self._power_range_W = (math.inf, 0.0)

    def mark(self, at: float) -> None:
        """Read the counter on both sides of `at`, the start or the end of the call."""
        self._marks.append(at)

    def next_read_at(self) -> float:
        power, utilization = self._logs[Sensor.POWER], self._logs[Sensor.UTILIZATION]
        regular = self._next_regular_read(max(power.at, utilization.at))
        times = [min(regular, self._read_at + 1.5 * READ_PERIOD_S), self._counter_due()]
        if power.is_cheap and self._reads_power:
            times.append(self._power_clock.next_probe())
        if utilization.is_cheap:
            times.append(self._utilization_clock.next_probe())
        return max(min(times), self._read_at + _AFTER_UPDATE_S)

    def routine_passes(self, first_at: float) -> list[float]:
        """The times of further passes like the one at `first_at`, if nothing can change the plan until they are done.

        Their readings can be observed together. After a sleep the processor's caches are cold, so that costs a
        fraction of observing each pass by itself.
        """
        clocks, counter = (self._power_clock, self._utilization_clock), self._logs[Sensor.COUNTER]
        is_learning = self._held is not None or any(
            clock.is_searching or clock.next_probe() < math.inf for clock in clocks
        )
        is_counter_routine = self._counter_period_s == READ_PERIOD_S or not self._reads_power
        sensors = self.due(first_at)
        if is_learning or self._marks or not all(self._logs[sensor].is_cheap for sensor in sensors):
            return []
        if counter.value is not None and self._reads_power and (Sensor.COUNTER in sensors) != is_counter_routine:
            return []
        # The recorder needs the update that follows an interval's end.
        until = min(
            self._history.needed_at + self._history.utilization.period_s + READ_PERIOD_S, first_at + _MAX_BATCH_S
        )
        until = until if is_counter_routine else min(until, self._counter_due() - READ_PERIOD_S / 2)
        times = [first_at]
        while (at := self._next_regular_read(times[-1])) < until:
            times.append(at)
        return times[1:]

    def due(self, now: float) -> list[Sensor]:
        """The sensors to read now, in order."""
        never_raises = [Sensor.POWER, Sensor.UTILIZATION] if self._reads_power else [Sensor.UTILIZATION]
        due = [sensor for sensor in never_raises if self._logs[sensor].is_cheap or self._is_affordable(sensor, now)]
        if now >= self._counter_due():
            due.append(Sensor.COUNTER)
        if now >= self._instant_power_due():
            due.append(Sensor.INSTANT_POWER)
        return due

    def observe(self, now: float, readings: list[RawReading]) -> None:
        """Take the readings of the pass that began at `now`."""
        if self._began_at is None:
            self._began_at = now
            self._power_clock.search(now)
        self._read_at, history = now, self._history
        readings = [reading._replace(value=None) if reading.seconds > _MAX_READ_S else reading for reading in readings]
        if readings and readings[-1].at - readings[0].at > _MAX_READ_S:
            readings = [reading._replace(value=None) for reading in readings]
        values: dict[Sensor, float | None] = {}
        with history.lock:
            for reading in readings:
                if reading.sensor is Sensor.UTILIZATION:
                    self._add_utilization(reading)
                else:
                    values[reading.sensor] = reading.value
                    self._log_energy_read(reading)
                history.read_at = now if reading.value is not None else history.read_at
            if values:
                # On a busy machine an update can come between the reads of one pass. The counter's time matters most.
                counter_at = max((reading.at for reading in readings if reading.sensor is Sensor.COUNTER), default=0.0)
                self._add_energy(_EnergyReadings(max(readings[0].at + readings[0].seconds, counter_at), values))
            history.lock.notify_all()

    def close(self, at: float) -> None:
        """Hand over all that is held back, since the call ended at `at` and no more readings will come."""
        history = self._history
        with history.lock:
            if self._held is not None:
                self._release(is_last=True)
            if not history.knows_energy(at):
                history.energy.close()
            self._date_utilization()
            history.utilization.hold_until(min(at, self._logs[Sensor.UTILIZATION].at + 2 * READ_PERIOD_S))
            history.power.classify(history.utilization)
            history.traits = self._traits()

    def has_passed(self, at: float) -> bool:
        """Whether the energy is known up to `at`, or would be if `close` were called."""
        if self._held:
            is_read = not self._marks or self._logs[Sensor.COUNTER].value is None
            is_dated = self._power_clock.period_s is not None or not self._power_clock.is_searching
            return is_read and self._read_at > at and is_dated
        return self._history.knows_energy(at) and self._read_at > at - _MAX_PAUSE_S

    # When to read

    def _next_regular_read(self, last_at: float) -> float:
        period_s = min(self._power_clock.period_s or 0.0, READ_PERIOD_S)
        return min(self._after_update(last_at + READ_PERIOD_S - period_s + 1e-3), last_at + 1.5 * READ_PERIOD_S)

    def _is_affordable(self, sensor: Sensor, now: float) -> bool:
        return now - self._logs[sensor].at >= self._logs[sensor].affordable_period_s

    def _after_update(self, at: float) -> float:
        """The first instant from `at` on that is just after an update of power and energy."""
        update = self._power_clock.next_update(at - _AFTER_UPDATE_S)
        return update.latest + _AFTER_UPDATE_S if update else at

    def _spaced(self, sensor: Sensor, period_s: float) -> float:
        """The update that is nearest to `period_s` after the sensor's last read."""
        read_at = self._logs[sensor].at
        slack_s = min(self._power_clock.period_s or 0.0, period_s) / 2
        return self._after_update(read_at + period_s - slack_s) if read_at > -math.inf else read_at

    @property
    def _counter_period_s(self) -> float:
        counter, check = self._logs[Sensor.COUNTER], self._check
        if check.allows_fast_reads and counter.is_cheap and counter.value is not None:
            return READ_PERIOD_S
        period_s = check.loss_per_read_s / _MAX_COUNTER_LOSS if check.is_usable else _MAX_COUNTER_PERIOD_S
        return min(max(round(period_s, 0), _GENTLE_PERIOD_S), _MAX_COUNTER_PERIOD_S)

    def _counter_due(self) -> float:
        counter = self._logs[Sensor.COUNTER]
        if not self._reads_power:
            return math.inf
        if self._is_searching_on_counter:
            return counter.at + _COUNTER_SEARCH_STEP_S
        due = self._spaced(Sensor.COUNTER, self._counter_period_s)
        if self._marks and counter.value is not None:
            mark = self._marks[0]
            if counter.at < mark - READ_PERIOD_S:
                return mark
            update = self._power_clock.next_update(mark)
            return min(due, update.latest + _AFTER_UPDATE_S if update else max(mark, counter.at + READ_PERIOD_S))
        return due

    @property
    def _is_searching_on_counter(self) -> bool:
        """A power reading that never changes shows no updates, and leaves a few dense reads of the counter."""
        counter, age_s = self._logs[Sensor.COUNTER], self._read_at - (self._began_at or 0.0)
        return (
            _QUIET_POWER_S < age_s < _QUIET_POWER_S + _COUNTER_SEARCH_S
            and self._logs[Sensor.POWER].changed_at < (self._began_at or 0.0)
            and counter.is_cheap
            and counter.value is not None
            and self._power_clock.period_s is None
        )

    def _instant_power_due(self) -> float:
        instant = self._logs[Sensor.INSTANT_POWER]
        if not self._check.allows_fast_reads and not (self._reads_power and self._has_no_counter):
            return math.inf
        if instant.value is not None and instant.is_cheap:
            due = self._spaced(Sensor.INSTANT_POWER, READ_PERIOD_S)
            # With no known updates, a little early, so that it joins the next regular pass.
            return due if self._power_clock.period_s else due - READ_PERIOD_S / 10
        # One read can be slow by chance, but not where the counter's are slow too.
        is_settled = not self._logs[Sensor.COUNTER].is_cheap and instant.value is not None
        return instant.at + (_RETRY_INSTANT_S if is_settled else _GENTLE_PERIOD_S)

    @property
    def _has_no_counter(self) -> bool:
        return self._held is None and self._logs[Sensor.COUNTER].value is None

    # What the readings mean

    def _add_utilization(self, reading: RawReading) -> None:
        log, clock, track = self._logs[Sensor.UTILIZATION], self._utilization_clock, self._history.utilization
        previous_at, has_changed = log.at, log.value not in (None, reading.value)
        if reading.value is None or reading.at - previous_at > _MAX_PAUSE_S:
            self._date_utilization()
            track.interrupt()
            has_changed = False
        log.add(reading, clock)
        self._history.has_utilization = reading.value is not None
        if reading.value is None:
            return
        read_at = reading.at + reading.seconds
        self._undated.append(_Utilization(read_at, reading.value, (previous_at + read_at) / 2 if has_changed else None))
        if not self._awaits_period(read_at):
            self._date_utilization()
        elif not any(undated.percent for undated in self._undated):
            self._date_utilization(until=read_at - MAX_PERIOD_S)  # No rise that is still to come reaches back so far.

    def _awaits_period(self, now: float) -> bool:
        """A GPU's first rise from idle covers one period, which only the next change shows.

        Dated by the default period, it would add most of a second to the idle time of a slow sensor.
        """
        if self._utilization_clock.likely_period_s is not None or self._undated[0].percent:
            return False
        rise = next((undated for undated in self._undated if undated.percent), None)
        return rise is None or (rise.percent < 100 and now - rise.read_at < MAX_PERIOD_S)

    def _date_utilization(self, until: float = math.inf) -> None:
        clock, track = self._utilization_clock, self._history.utilization
        track.period_s = min(clock.likely_period_s or DEFAULT_PERIOD_S, MAX_PERIOD_S)
        while self._undated and self._undated[0].read_at <= until:
            read_at, percent, changed_at = self._undated.pop(0)
            track.add(clock.last_update(read_at) or changed_at or read_at - track.period_s, percent)

    def _log_energy_read(self, reading: RawReading) -> None:
        # Power and the counter update together. Only one of them feeds the clock, or an update would count twice.
        is_power_quiet = self._logs[Sensor.POWER].changed_at < self._logs[Sensor.COUNTER].at - _QUIET_POWER_S
        feeds_clock = reading.sensor is Sensor.POWER or (reading.sensor is Sensor.COUNTER and is_power_quiet)
        self._logs[reading.sensor].add(reading, self._power_clock if feeds_clock else None)

    def _add_energy(self, readings: _EnergyReadings) -> None:
        self._history.has_energy = any(
            self._logs[sensor].value is not None for sensor in (Sensor.POWER, Sensor.COUNTER)
        )
        if self._marks and Sensor.COUNTER in readings.values:
            made_at = self._date(readings.read_at)
            self._marks = [mark for mark in self._marks if mark >= made_at and readings.read_at - mark < _MAX_PAUSE_S]
        if self._held is None:
            made_at = self._date(readings.read_at)
            self._compare(readings, made_at)
            self._record(readings, made_at)
            return
        self._held.append(readings)
        age_s = readings.read_at - self._held[0].read_at
        has_block = Sensor.COUNTER in readings.values and age_s > 0.95 * _GENTLE_PERIOD_S
        if has_block or age_s > _MAX_HOLD_S:
            self._release(is_last=False)

    def _release(self, is_last: bool) -> None:
        held, self._held = self._held or [], None
        for readings in held:
            self._compare(readings, self._date(readings.read_at))
        if not self._check.has_compared and (is_last or len(held) > 1):
            self._check.close_block()
        for readings in held:
            self._record(readings, self._date(readings.read_at))

    def _date(self, read_at: float) -> float:
        return self._power_clock.last_update(read_at) or read_at

    def _compare(self, readings: _EnergyReadings, at: float) -> None:
        values = readings.values
        for _ in values.keys() - {Sensor.POWER}:
            self._check.count_read()
        if Sensor.POWER in values:
            self._check.add_power(at, values[Sensor.POWER])
        if Sensor.COUNTER in values:
            self._check.add_counter(at, values[Sensor.COUNTER], min(self._power_clock.period_s or 1, READ_PERIOD_S))

    def _record(self, readings: _EnergyReadings, at: float) -> None:
        values, history = readings.values, self._history
        power_W = values.get(Sensor.POWER, self._logs[Sensor.POWER].value)
        self._choose_method()
        date_error_s = min(self._power_clock.date_error_s(readings.read_at), READ_PERIOD_S)
        history.energy.date_error_s = date_error_s if self._is_counter_used else 0.0
        if not self._is_counter_used:
            history.energy.add(at, None, power_W)
        elif Sensor.COUNTER in values:
            history.energy.add(at, values[Sensor.COUNTER], power_W)
        else:
            history.energy.add_power(at, power_W)
        if (instant_W := values.get(Sensor.INSTANT_POWER)) is not None:
            history.power.add(PowerPoint(at, instant_W, INSTANT_WINDOW_S))
            if (counter_J := values.get(Sensor.COUNTER)) is not None:
                self._instant_check.add(at, counter_J, instant_W)
        elif power_W is not None and not self._reads_instant_power(readings.read_at):
            is_instant = self._check.power_window_s == 0
            history.power.add(PowerPoint(at, power_W, INSTANT_WINDOW_S if is_instant else MEAN_WINDOW_S))
        if power_W is not None:
            self._power_range_W = (min(self._power_range_W[0], power_W), max(self._power_range_W[1], power_W))
        if at >= self._traits_due:
            self._traits_due = at + _GENTLE_PERIOD_S
            history.resolution_s = self._power_clock.period_s or READ_PERIOD_S
            history.is_power_dated = self._power_clock.period_s is not None or self._changes_at_each_read
            history.traits = self._traits()

    @property
    def _changes_at_each_read(self) -> bool:
        """A sensor that is too fast for the clock to follow is dated well enough by its reads."""
        return (
            self._logs[Sensor.POWER].changed_at >= self._read_at
            and (self._power_clock.confirmed_period_s or 0) < READ_PERIOD_S / 2
        )

    def _reads_instant_power(self, now: float) -> bool:
        instant = self._logs[Sensor.INSTANT_POWER]
        return instant.value is not None and instant.is_cheap and 0 <= now - instant.at < 2 * READ_PERIOD_S

    def _choose_method(self) -> None:
        was_used, self._is_counter_used = self._is_counter_used, self._check.is_usable
        if was_used and not self._is_counter_used and (slow := self._check.slow):
            fault = f"gives {slow.ratio:.0%} of what the power sensor does" if slow.ratio else "stands still"
            self._history.on_incident("counter_stuck", f"the energy counter {fault}; integrating power instead")

    def _traits(self) -> SensorTraits:
        check, overall, has_counter = self._check, self._check.overall, self._logs[Sensor.COUNTER].value is not None
        low_W, high_W = self._power_range_W
        return SensorTraits(
            power_period_s=self._power_clock.confirmed_period_s,
            power_window_s=check.power_window_s,
            instant_power_is_mean=self._instant_check.is_mean,
            utilization_period_s=self._utilization_clock.confirmed_period_s,
            utilization_window_s=self._utilization_clock.confirmed_period_s
            and self._history.utilization.measured_window_s,
            read_cost_s={sensor.value: log.cost_s for sensor, log in self._logs.items() if log.cost_s is not None},
            counter_read_period_s=self._counter_period_s if has_counter else None,
            reads_lower_counter=check.reads_lower_it,
            counter_to_power=overall.ratio if overall else None,
            counter_to_power_error=overall.error if overall else None,
            reads_instant_power=self._reads_instant_power(self._read_at + _MAX_READ_S / 10),
            power_swing_W=max(high_W - low_W, 0.0),
        )
