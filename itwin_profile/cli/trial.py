"""`trial`: measures what a change would gain, in runs that are thrown away."""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from itwin_profile.cli.options import AsJson
from itwin_profile.common.log import warn
from itwin_profile.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from itwin_profile.launch.trial.runner import Gain

_LEAST_GAIN = 0.03  # A few rounds may agree by chance.


def trial(
    command: Annotated[list[str], typer.Argument(help="The command, after --, or a Python script.")],
    change: Annotated[
        list[str] | None,
        typer.Option(help="workers, pinning, threads, tf32 or free-loader; by default all that apply."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="The time for which each run is timed.")] = 4.0,
    rounds: Annotated[int, typer.Option(min=2, max=100, help="How often each change is run.")] = 3,
    timeout: Annotated[float, typer.Option(min=1, help="The seconds that a run may take to start up.")] = 600.0,
    writable: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, file_okay=False, help="Another folder that it writes to. Its writes are thrown away."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure what a change would gain, without editing the script.

    Each run is a few steps long, has no network, and cannot change a file: `itwin-profile trial -- python train.py`.
    """
    from itwin_profile.launch.trial.changes import CHANGES
    from itwin_profile.launch.trial.runner import Trial
    from itwin_profile.views.tables import Table
    from itwin_profile.views.terminal import make_console, render_table

    for name in set(change or ()) - CHANGES.keys():
        raise ConfigError(f"there is no change '{name}'. {did_you_mean(name, CHANGES)}")
    if command[0].endswith(".py") and Path(command[0]).is_file():
        command = [sys.executable, *command]
    if shutil.which(command[0]) is None:
        raise ConfigError(f"there is no script or command {command[0]}")
    gains = Trial(command, seconds, rounds, writable or (), timeout).run(list(dict.fromkeys(change or ())), warn)
    for gain in (gain for gain in gains if gain.error):
        warn(f"with {gain.change}, {gain.error}")
    if as_json:
        print(json.dumps({"changes": list(map(asdict, gains))}, indent=2))
    elif gains:
        note = (
            f"Each figure is the mean of {rounds} rounds, with twice its standard error. Nothing was saved or logged."
        )
        make_console().print(render_table(Table("Trial", ["Change", "Speed", "Edit"], list(map(_row, gains)), note)))
    else:
        print("None of the changes that a trial can make applies to this script.")


def _row(gain: "Gain") -> list[str]:
    if gain.speedup is None:
        return [gain.change, "failed", ""]
    is_gain = gain.speedup - 1 > max(gain.noise, _LEAST_GAIN)
    return [gain.change, f"{gain.speedup:.2f} times (+/- {gain.noise:.2f})", gain.edit if is_gain else "no clear gain"]
