"""`doctor`: checks of the drivers, the host and the tracker, and the self-test."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import TrackingUri, with_settings
from itwin_profile.settings import Settings


@with_settings("backend", "savedir", "extra_metrics", "start_timeout")
def doctor(
    tracking_uri: TrackingUri = None,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also train on a real GPU for 90 s, and check the figures.")
    ] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Check drivers, devices, sensors and the tracker. Exits with 1 if something that is there does not work."""
    from itwin_profile.backends.registry import check_backend
    from itwin_profile.cli.doctor.checks import run_checks
    from itwin_profile.views.terminal import make_console, plain

    checked, console, has_failed = Settings.resolve(settings), make_console(), False
    check_backend(checked)
    section = None
    for check in chain(run_checks(checked, tracking_uri), _self_test(checked) if self_test else ()):
        if check.section != section:
            console.print(plain(section := check.section, "bold"))
        mark, style = {True: ("ok  ", "green"), False: ("FAIL", "red"), None: ("--  ", "dim")}[check.passed]
        console.print(plain(f"  {mark}", style), plain(check.text), soft_wrap=True)
        has_failed |= check.passed is False
    raise typer.Exit(int(has_failed))


def _self_test(settings: Settings) -> Iterator[Any]:
    from itwin_profile.cli.doctor.self_test import TorchLoad, run_self_test
    from itwin_profile.cli.doctor.training_test import check_training

    load = TorchLoad()
    yield from run_self_test(settings, load)
    yield from check_training(settings, load.torch)
