"""Every setting, defined once for Python, YAML, flags and the environment."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from itwin_profile.errors import ConfigError, did_you_mean

ENV_PREFIX = "ITWIN_PROFILE_"
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def parse_bool(value: object) -> bool:
    """Read a switch, also from the text that YAML quoting and the environment make of it."""
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise ValueError(f"must be true or false, not {value!r}")
    return _TRUTH[word]


def _number(minimum: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not minimum <= number <= 1e9:
            raise ValueError(f"must be a number of at least {minimum:g}, not {value!r}")
        return number

    return parse


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise ValueError(f"must be text, not {value!r}")
    return str(value)


def _job_id(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", text := _text(value)):
        raise ValueError(f"names a folder, so use up to 128 letters, digits, '.', '-' and '_', not {value!r}")
    return text


def _setting(default: Any, parse: Callable[[Any], Any], meaning: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": meaning})


@dataclass(frozen=True)
class Settings:
    """Checked settings. Build them with `Settings.resolve`."""

    probing_interval: float = _setting(1.0, _number(0.05), "Seconds between logged samples.")
    warmup_time: float = _setting(5.0, _number(0), "Seconds before the logged series begin.")
    log_interval: float | None = _setting(None, _number(0.05), "Average to this many seconds for the loggers.")
    backend: str = _setting("auto", _text, "auto, nvidia, amd, dcgm, simulated, or a plug-in's name.")
    savedir: str = _setting("itwin-profile", _text, "Folder of recordings, one subfolder per job.")
    job_id: str | None = _setting(None, _job_id, "Launches with the same id add to one job.")
    offline: bool = _setting(False, parse_bool, "Record without contacting the tracker.")
    start_timeout: float = _setting(5.0, _number(0), "Longest wait for the first reading, in seconds.")
    flush_timeout: float = _setting(10.0, _number(0), "Longest wait for the last samples, in seconds.")
    finish_timeout: float = _setting(60.0, _number(0), "Longest wait for uploads, job totals and the report.")
    extra_metrics: bool = _setting(False, parse_bool, "Also log SM, tensor-core and DRAM activity.")
    idle_causes: bool = _setting(True, parse_bool, "Sample the training thread's stack to explain idle time.")
    stall_timeout: float = _setting(15.0, _number(1), "Seconds without a step before a busy GPU counts as stalled.")
    carbon_intensity: float | None = _setting(None, _number(0), "Grid intensity in g CO2e per kWh.")
    electricity_price: float | None = _setting(None, _number(0), "Price of one kWh, in your currency.")
    pue: float = _setting(1.0, _number(1), "The data centre's power usage effectiveness.")

    def __post_init__(self) -> None:
        if self.log_interval is not None and self.log_interval < self.probing_interval:
            raise ConfigError(
                f"log_interval ({self.log_interval:g}) must be at least probing_interval ({self.probing_interval:g})"
            )

    @classmethod
    def resolve(cls, explicit: Mapping[str, Any]) -> "Settings":
        """Check `explicit`, and fill what it leaves out (or gives as None) from the environment."""
        known = {each.name: each for each in fields(cls)}
        for name in explicit:
            if name not in known:
                raise ConfigError(f"unknown setting '{name}'. {did_you_mean(str(name), known)}")
        values = {}
        for name, definition in known.items():
            source, value = name, explicit.get(name)
            if value is None:
                source = ENV_PREFIX + name.upper()
                value = os.environ.get(source) or None
            if value is not None:
                try:
                    values[name] = definition.metadata["parse"](value)
                except ValueError as error:
                    raise ConfigError(f"{source} {error}") from None
        # Absolute, because training may change the working directory.
        values["savedir"] = os.path.abspath(os.path.expanduser(values.get("savedir", cls.savedir)))
        return cls(**values)

    @property
    def samples_per_point(self) -> int:
        """How many recorded intervals make one logged point."""
        return round((self.log_interval or self.probing_interval) / self.probing_interval)

    @property
    def logged_interval_s(self) -> float:
        return self.samples_per_point * self.probing_interval


SETTING_NAMES = tuple(each.name for each in fields(Settings))
