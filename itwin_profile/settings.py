"""Every setting, defined once for Python, YAML, flags and the environment."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

from itwin_profile import hooks
from itwin_profile.common.carbon import REGIONS, find_region
from itwin_profile.common.kinds import KINDS, OPPORTUNITIES
from itwin_profile.common.paths import absolute_path, checked_path
from itwin_profile.errors import ConfigError, did_you_mean

ENV_PREFIX = "ITWIN_PROFILE_"
DEMO_BACKEND = "demo"  # Unlike other simulated readings, its own follow the job, and so can give findings.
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


def _backend(value: Any) -> str:
    return _text(value).strip().lower()


def _job_id(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", text := _text(value)):
        raise ValueError(f"names a folder, so use up to 128 letters, digits, '.', '-' and '_', not {value!r}")
    return text


def _prefix(value: Any) -> str:
    if not re.fullmatch(r"(\w[\w .-]*/)*(\w[\w .-]*)?", text := _text(value)) or len(text) > 100:
        raise ValueError(f"starts a key, so use up to 100 letters, digits, '.', '-', '_' and '/', not {value!r}")
    return f"{text}/" if text[-1].isalnum() else text


def _region(value: Any) -> str:
    if (region := find_region("NO" if value is False else _text(value))) is None:  # Others' YAML reads Norway as false.
        hint = did_you_mean(str(value).title(), (known.names[0] for known in REGIONS))
        raise ValueError(f"has no figure for {value!r}, so give carbon_intensity or another country. {hint}")
    return region.names[0]


def _path(value: Any) -> str:
    return absolute_path(_text(value))


def _names(value: Any) -> tuple[str, ...]:
    """One name, a list of names, or names with commas between them."""
    given = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    names = [name.strip() for key in given for name in _text(key).split(",")]
    if not all(names):
        raise ValueError(f"must be one or more names, not {value!r}")
    return tuple(dict.fromkeys(names))


def _names_among(what: str, known: Sequence[str]) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        names = _names(value) if value else ()
        for name in set(names) - set(known):
            raise ValueError(f"has no {what} '{name}'. {did_you_mean(name, known)}")
        return names

    return parse


def _url(value: Any) -> str:
    """The complaints leave the value out, since it may hold a password."""
    text = value.strip() if isinstance(value, str) else ""
    parts = urlsplit(text)
    if "@" in text or parts.query:
        raise ValueError(
            f"must hold no credentials or query: use {ENV_PREFIX}PROMETHEUS_TOKEN, "
            f"or prometheus_username and {ENV_PREFIX}PROMETHEUS_PASSWORD"
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[^!-~]", text):
        raise ValueError("must be an address such as http://prometheus:9090")
    return text.rstrip("/")


def _setting(default: Any, parse: Callable[[Any], Any], meaning: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": meaning})


def _list_setting(flag_for_one: str, meaning: str) -> Any:
    return field(default=(), metadata={"parse": _names, "help": meaning, "flag_for_one": flag_for_one})


@dataclass(frozen=True)
class Settings:
    """Checked settings. Build them with `Settings.resolve`."""

    probing_interval: float = _setting(1.0, _number(0.05), "The seconds between samples.")
    warmup_time: float = _setting(5.0, _number(0), "The seconds before MLflow's charts begin.")
    log_interval: float | None = _setting(None, _number(0.05), "Give the loggers means over this many seconds.")
    backend: str = _setting(
        "auto",
        _backend,
        "The source of readings: auto, nvidia, amd, dcgm, demo (a simulated GPU), simulated, or a plug-in.",
    )
    savedir: str = _setting("itwin-profile", _text, "The folder of recordings, with a subfolder for each job.")
    job_id: str | None = _setting(None, _job_id, "Launches with the same id add to one job.")
    offline: bool = _setting(False, parse_bool, "Only record. `sync` can upload the job to MLflow later.")
    start_timeout: float = _setting(5.0, _number(0), "The longest wait for the first reading, in seconds.")
    flush_timeout: float = _setting(10.0, _number(0), "The longest wait for the last samples, in seconds.")
    finish_timeout: float = _setting(
        60.0, _number(0), "The longest wait for totals, uploads and the report, in seconds."
    )
    extra_metrics: bool = _setting(False, parse_bool, "Also log SM, tensor-core and DRAM activity.")
    idle_causes: bool = _setting(True, parse_bool, "Sample the training thread's stack to explain idle time.")
    stall_timeout: float = _setting(15.0, _number(1), "The seconds with no sign of life from which a hang is judged.")
    carbon_intensity: float | None = _setting(None, _number(0), "The grid's carbon intensity, in g CO2e per kWh.")
    electricity_price: float | None = _setting(None, _number(0), "The price of one kWh, in your currency.")
    pue: float = _setting(1.0, _number(1), "The data centre's power usage effectiveness.")
    # For the dcgm backend. Settings are recorded, so a token or password is never one.
    prometheus_url: str | None = _setting(None, _url, "The Prometheus that scrapes dcgm-exporter.")
    pods: tuple[str, ...] = _list_setting("--pod", "Read these pods' GPUs; with no other selector, this pod's.")
    namespace: str | None = _setting(None, _text, "Read the GPUs of pods in this namespace.")
    node_names: tuple[str, ...] = _list_setting("--node-name", "Read the GPUs of these Kubernetes nodes.")
    gpu_uuids: tuple[str, ...] = _list_setting("--gpu-uuid", "Read these GPUs from Prometheus.")
    prometheus_token_file: str | None = _setting(None, _path, "A file that holds a bearer token.")
    prometheus_username: str | None = _setting(None, _text, "The user name for basic authentication.")
    prometheus_password_file: str | None = _setting(None, _path, "A file that holds that user's password.")
    prometheus_ca_file: str | None = _setting(None, _path, "The certificates to trust for Prometheus, as PEM.")
    prometheus_timeout: float = _setting(10.0, _number(0.1), "The longest wait for Prometheus, in seconds.")
    metric_prefix: str | None = _setting(None, _prefix, "A prefix for our metrics' keys, such as system/.")
    auto_steps: bool = _setting(True, parse_bool, "Count the steps of torch's optimisers, until step() is called.")
    cuda_events: bool = _setting(True, parse_bool, "Time steps, phases and loading on the GPU, with CUDA events.")
    peak_tflops: float | None = _setting(None, _number(0.001), "One GPU's peak in TFLOP/s, for MFU.")
    gpu_hour_price: float | None = _setting(None, _number(0), "The price of one GPU for an hour, in your currency.")
    carbon_region: str | None = _setting(None, _region, "A country, whose mean carbon intensity is used.")
    private_recording: bool = _setting(
        True, parse_bool, "Let only you open a job's folder. Else it follows your umask."
    )
    disabled_hooks: tuple[str, ...] = _setting(
        (), _names_among("hook", hooks.NAMES), "Hooks to leave out of your process, with commas between."
    )
    ignore: tuple[str, ...] = _setting(
        (),
        _names_among("kind", [*KINDS, *OPPORTUNITIES]),
        "Kinds of findings and opportunities to leave out, with commas between.",
    )

    def __post_init__(self) -> None:
        if self.log_interval is not None and self.log_interval < self.probing_interval:
            raise ConfigError(
                f"log_interval ({self.log_interval:g}) must be at least probing_interval ({self.probing_interval:g})"
            )

    @classmethod
    def parse(cls, given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> dict[str, Any]:
        """Check the settings that are given, and return them in their own types. None counts as not given."""
        known, values = {declared.name: declared for declared in fields(cls)}, {}
        for name, value in given.items():
            if name not in known:
                raise ConfigError(f"unknown setting '{name}'. {did_you_mean(str(name), known)}")
            try:
                if value is not None and (name, value) != ("metric_prefix", ""):
                    values[name] = known[name].metadata["parse"](value)
            except ValueError as error:
                raise ConfigError(f"{name_of(name)} {error}") from None
        return values

    @classmethod
    def resolve(cls, explicit: Mapping[str, Any]) -> "Settings":
        """Check `explicit`, and fill what it leaves out from the environment. Each entry point does this once."""
        values = cls.parse(explicit)
        inherited = {name: os.environ.get(variable_of(name)) or None for name in SETTING_NAMES if name not in values}
        values.update(cls.parse(inherited, variable_of))
        # Absolute, because training may change the working directory.
        values["savedir"] = checked_path("savedir", values.get("savedir", cls.savedir))
        return cls(**values)

    @property
    def samples_per_point(self) -> int:
        """How many recorded intervals make one logged point."""
        return round((self.log_interval or self.probing_interval) / self.probing_interval)

    @property
    def logged_interval_s(self) -> float:
        return self.samples_per_point * self.probing_interval


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))


def variable_of(setting: str) -> str:
    """The environment variable that gives a setting."""
    return ENV_PREFIX + setting.upper()
