"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from itwin_profile import __version__
from itwin_profile.cli import dashboard, doctor, fetch, listing, results, run, sync, train, trial, ui
from itwin_profile.common.log import log_error, warn
from itwin_profile.errors import ConfigError, ProfileError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(results.summary)
app.command()(ui.ui)
app.command()(results.report)
app.command()(results.compare)
app.command(context_settings={"allow_interspersed_args": False})(trial.trial)
app.command("list")(listing.list_jobs)
app.command()(results.model_card)
app.command()(dashboard.dashboard)
app.command()(run.attach)
app.command()(sync.sync)
app.command()(results.export)
app.command()(fetch.fetch)
app.command()(doctor.doctor)
app.command()(train.train)
app.command()(train.init)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Find out how busy your GPUs were, what energy they used, why they sat idle, and what to change.

    Begin with `itwin-profile run train.py`, and then read the result with `summary` or `ui`.
    """
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    """Exit codes: 0 for success, 1 for a failure or a failed gate, 2 for wrong use."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A name may hold what the locale cannot show.
    try:
        app(prog_name="itwin-profile")
    except ProfileError as error:
        log_error("the command failed", error)
        warn(f"error: {error}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
