"""Arguments that several commands share."""

import difflib
import functools
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itwin_profile.common.log import warn
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError, ProfileError, RecordingError
from itwin_profile.settings import SETTING_NAMES, Settings, variable_of

if TYPE_CHECKING:
    from itwin_profile.recording.reader import Recording

Command = Callable[..., None]
PRICE_SETTINGS = ("carbon_intensity", "carbon_region", "electricity_price", "gpu_hour_price", "pue", "peak_tflops")
PROMETHEUS_SETTINGS = (
    "pods", "namespace", "node_names", "gpu_uuids", *(name for name in SETTING_NAMES if name.startswith("prometheus_")),
)  # fmt: skip
TIME_HELP = "how long ago (90m, 6h, 2d), a time such as 2026-03-01T14:00 (local, or add Z), or Unix seconds"
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
Job = Annotated[
    str | None, typer.Argument(help="A job's name, id or folder, or runs:/<id>; by default the newest job.")
]
TrackingUri = Annotated[str | None, typer.Option(help="The MLflow tracker; by default MLFLOW_TRACKING_URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command a flag for each of these settings, or for all. It gets those that are set as `settings`."""

    def decorate(command: Command) -> Command:
        chosen = [setting for setting in fields(Settings) if setting.name in (names or SETTING_NAMES)]

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {
                setting.name: value for setting in chosen if (value := arguments.pop(setting.name)) not in (None, [])
            }
            command(**arguments, settings=Settings.parse(given))

        flags = [
            inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(setting))
            for setting in chosen
        ]
        parameters = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "settings"
        ]
        with_flags.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in [*parameters, *flags]}
        return with_flags

    return decorate


def _flag(setting: "Field[Any]") -> Any:
    meaning = setting.metadata["help"]
    if for_one := setting.metadata.get("flag_for_one"):
        return Annotated[list[str] | None, typer.Option(for_one, f"{for_one}s", help=f"{meaning} May be repeated.")]
    if isinstance(setting.default, bool):
        return Annotated[
            bool | None, typer.Option(help=f"{meaning} It is {'on' if setting.default else 'off'} by default.")
        ]
    default = f"{setting.default:g}" if isinstance(setting.default, float) else setting.default
    if default not in (None, ()):
        meaning += f" The default is {default}."
    return Annotated[str | None, typer.Option(help=meaning, metavar="VALUE")]


def parse_time(flag: str, text: str, now: float) -> float:
    """As Unix time."""
    if text == "now":
        return now
    if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
        return max(now - float(ago[1]) * _UNIT_S[ago[2]], 0.0)
    if re.fullmatch(r"\d{9,10}(\.\d+)?", text):  # A smaller number is a duration that lacks its unit.
        return float(text)
    try:
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(f"{flag} must be {TIME_HELP}, not {text!r}") from None


def default_savedir() -> str:
    return os.environ.get(variable_of("savedir")) or Settings.savedir


def job_path(job: str | None) -> Path:
    """A folder as it is. Anything else may be the id of a job in the savedir, or a name, which gives its newest."""
    path, savedir = Path(job or default_savedir()).expanduser(), Path(default_savedir()).expanduser()
    if path.is_dir() or not job or not savedir.is_dir():
        return path
    if os.sep not in job and (savedir / job).is_dir():
        return savedir / job
    from itwin_profile.recording.reader import job_folders, name_in_tracker, read_streams

    names = []
    for folder in reversed(job_folders(savedir)):
        for stream in read_streams(folder, 0)[-1:] or read_streams(folder)[-1:]:
            name = stream.start.job.name or name_in_tracker(stream)
            if job in (stream.start.job.job_id, name):
                return folder
            names.append(name or stream.start.job.job_id)
    if close := difflib.get_close_matches(job, names, 1, 0.8):
        warn(f"there is no job {job} in {savedir}; did you mean {close[0]}?")
    return path


@contextmanager
def open_job(job: str | None, tracking_uri: str | None = None) -> Iterator["Recording"]:
    from itwin_profile.recording.copies import fuller_copies
    from itwin_profile.recording.reader import open_recording

    if not job or not job.startswith("runs:/"):
        recording = open_recording(job_path(job))
        for copy in fuller_copies(recording):
            warn(f"this copy of the job is cut off, and {copy} has more of it")
        yield recording
        return
    from itwin_profile.delivery.artifacts import download_recording
    from itwin_profile.loggers.mlflow.client import connect

    uri = existing_tracker(tracking_uri)
    with tempfile.TemporaryDirectory(prefix="itwin-profile-") as folder:
        with tracker_errors(uri):
            recording = download_recording(
                connect(uri, attempts=3), job.removeprefix("runs:/").strip("/").split("/")[0], Path(folder)
            )
        yield recording


def existing_tracker(tracking_uri: str | None) -> str:
    """The tracker to read from. Reading must not make an empty store."""
    from itwin_profile.loggers import MLFlowLogger
    from itwin_profile.loggers.mlflow.target import SQLITE

    uri = MLFlowLogger(tracking_uri=tracking_uri).tracking_uri
    if uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE).partition("?")[0]).exists():
        raise ConfigError(f"there is no MLflow store at {uri}: give --tracking-uri, or set MLFLOW_TRACKING_URI")
    return uri


@contextmanager
def tracker_errors(tracking_uri: str) -> Iterator[None]:
    from itwin_profile.loggers.mlflow.client import configure_own_process

    configure_own_process(tracking_uri)
    try:
        yield
    except (ConfigError, RecordingError):
        raise
    except Exception as error:  # MLflow's plug-ins raise the errors of their own libraries.
        raise ProfileError(f"MLflow at {tracking_uri} failed ({describe(error)})") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ProfileError(f"cannot write {path} ({error.strerror or error})") from error
