"""What a stream's profile holds of each GPU: its sensors' traits and its power levels."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, cast

Record = TypeVar("Record")
USUAL_POWER_PERIOD_S = 0.1  # between the updates of most NVIDIA cards, until a sensor has shown its own
POWER_LAG_S = 0.6  # of a sensor that gives the mean of the last second: half of that, and an update
MIN_BUSY_SHARE = 0.8  # A window that is less busy is not searched for waiting: small kernels draw little too.
# With a context, the cards in public recordings idle at 17% to 36% of their default power limit.
MIN_IDLE_SHARE_OF_LIMIT = 0.15
MAX_IDLE_SHARE_OF_LIMIT = 0.4
_BIN_WIDTH = 0.02
# An H100 that waits in a collective draws 152 W, where it idles at 122 W and works at 550 W, under a limit of 700 W.
_SPINNING_OVER_IDLE = 152 / 122
_WAITING_OVER_IDLE = 1.35
_WAITING_SHARE_OF_SWING = 0.1
_WAITING_SHARE_OF_LIMIT = 0.24
MIN_WORKING_OVER_WAITING = 1.6
_WORKING_QUANTILE = 0.95


def from_known_keys(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Build a dataclass from JSON, ignoring the keys that a later release has added."""
    return kind(
        **{declared.name: values[declared.name] for declared in fields(cast(Any, kind)) if declared.name in values}
    )


@dataclass(frozen=True)
class SensorTraits:
    """What the sampler has learnt of one GPU's sensors. None is what it has not been able to tell."""

    power_period_s: float | None = None  # between updates of power and energy
    power_window_s: float | None = None  # what the usual power reading averages over; 0 if it is instantaneous
    instant_power_is_mean: bool | None = None  # whether it averages over the whole period, and not a short part
    utilization_period_s: float | None = None
    utilization_window_s: float | None = None
    read_cost_s: dict[str, float] = field(default_factory=dict)  # by sensor
    counter_read_period_s: float | None = None
    reads_lower_counter: bool | None = None
    counter_to_power: float | None = None  # the counter's energy over the power sensor's, while the counter was used
    counter_to_power_error: float | None = None
    reads_instant_power: bool = False
    power_swing_W: float = 0.0  # from the lowest power reading to the highest


@dataclass
class PowerLevels:
    """How much power one GPU drew when idle, and while it read as busy."""

    lowest_W: float | None = None
    idle_W: float | None = None  # with a context open
    busy_s_by_W: dict[int, float] = field(default_factory=dict)  # a histogram
    idle_while_busy_s: float = 0.0  # the part of that time in which no kernel ran

    def add(self, power_W: float, busy_share: float, seconds: float) -> None:
        if busy_share >= MIN_BUSY_SHARE:
            level_W = round(math.exp(_BIN_WIDTH * round(math.log(power_W) / _BIN_WIDTH)))
            self.busy_s_by_W[level_W] = round(self.busy_s_by_W.get(level_W, 0.0) + seconds, 4)
            self.idle_while_busy_s += (1 - busy_share) * seconds

    @property
    def working_W(self) -> float:
        return self._quantile_W(_WORKING_QUANTILE)

    def waiting_s(self, default_limit_W: float | None) -> float | None:
        """The time in which the GPU read as busy but drew about its idle power. None if that power has no bound."""
        if (max_W := self.max_waiting_W(default_limit_W)) is None:
            return None
        low_s = sum(seconds for level_W, seconds in self.busy_s_by_W.items() if level_W <= max_W)
        return max(low_s - self.idle_while_busy_s, 0.0)

    def max_waiting_W(self, default_limit_W: float | None) -> float | None:
        """0 for a GPU that never drew much more. It has not waited, and runs light kernels."""
        working_W = self.working_W
        if self.idle_W is not None:
            swing_W = working_W - self.idle_W
            max_W = max(_WAITING_OVER_IDLE * self.idle_W, self.idle_W + _WAITING_SHARE_OF_SWING * swing_W)
        elif default_limit_W:
            max_W = _WAITING_SHARE_OF_LIMIT * default_limit_W
        else:
            return None
        return max_W if working_W >= MIN_WORKING_OVER_WAITING * max_W else 0.0

    def idle_and_spinning_W(self, default_limit_W: float | None) -> tuple[float, float] | None:
        """Unless the idle power was seen, the lowest reading may be of a GPU with no context, or of one at work."""
        idle_W = self.idle_W
        if idle_W is None:
            if not default_limit_W:
                return None
            lowest_W = self.lowest_W if (self.lowest_W or math.inf) <= MAX_IDLE_SHARE_OF_LIMIT * default_limit_W else 0
            idle_W = max(lowest_W or 0, MIN_IDLE_SHARE_OF_LIMIT * default_limit_W)
        return idle_W, _SPINNING_OVER_IDLE * idle_W

    def mean_W_of_lowest(self, seconds: float) -> float | None:
        """The mean power of the `seconds` of busy time in which the GPU drew least."""
        joules, left_s = 0.0, seconds
        for level_W, level_s in sorted(self.busy_s_by_W.items()):
            joules, left_s = joules + level_W * min(level_s, left_s), max(left_s - level_s, 0.0)
        return joules / seconds if seconds else None

    def _quantile_W(self, share: float) -> float:
        left_s = share * sum(self.busy_s_by_W.values())
        for level_W, seconds in sorted(self.busy_s_by_W.items()):
            if (left_s := left_s - seconds) <= 0:
                return level_W
        return 0.0


class DeviceProfile(NamedTuple):
    """One GPU's entry in a stream's profile."""

    power: PowerLevels
    sensors: SensorTraits

    def to_json(self) -> dict[str, Any]:
        return {"power": asdict(self.power), "sensors": asdict(self.sensors)}

    @classmethod
    def from_profile(cls, profile: dict[str, Any], number: int) -> "DeviceProfile | None":
        if (entry := profile.get("devices", {}).get(str(number))) is None:
            return None
        power, sensors = from_known_keys(PowerLevels, entry["power"]), from_known_keys(SensorTraits, entry["sensors"])
        power.busy_s_by_W = {int(level_W): seconds for level_W, seconds in power.busy_s_by_W.items()}
        return cls(power, sensors)
