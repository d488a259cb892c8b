from typing import Any

import typer

from itwin_profile.cli.options import TrackingUri, with_settings
from itwin_profile.settings import Settings


@with_settings("backend", "savedir", "extra_metrics", "start_timeout")
def doctor(tracking_uri: TrackingUri = None, *, settings: dict[str, Any]) -> None:
    """Check drivers, devices, sensors and the tracker. Exits with 1 if something that is there does not work."""
    from itwin_profile.backends.registry import check_backend
    from itwin_profile.diagnosis.checks import run_checks
    from itwin_profile.views.terminal import make_console, plain

    checked, console, has_failed = Settings.resolve(settings), make_console(), False
    check_backend(checked)
    section = None
    for check in run_checks(checked, tracking_uri):
        if check.section != section:
            console.print(plain(section := check.section, "bold"))
        mark, style = {True: ("ok  ", "green"), False: ("FAIL", "red"), None: ("--  ", "dim")}[check.passed]
        console.print(plain(f"  {mark}", style), plain(check.text), soft_wrap=True)
        has_failed |= check.passed is False
    raise typer.Exit(int(has_failed))
