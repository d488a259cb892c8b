"""`python -m itwin_profile.launch.worker TARGET [ARGUMENT ...]`: the process in which a script runs."""

import signal
import sys
import traceback

from itwin_profile.common.log import suppress_and_log, warn
from itwin_profile.errors import ConfigError
from itwin_profile.launch.config import LaunchConfig
from itwin_profile.launch.program import run_program, users_part
from itwin_profile.launch.session import ScriptSession


def main(target: str, *arguments: str) -> None:
    plan = LaunchConfig.from_environment()
    try:
        session = ScriptSession(plan)
    except ConfigError as error:
        warn(f"error: {error}")
        sys.exit(2)
    session.begin()
    exit_code, account = 0, ""
    try:
        run_program(target, plan.is_module, arguments)
    except SystemExit as request:
        exit_code = request.code if isinstance(request.code, int) else int(request.code is not None)
        account = f"exited with {request.code!r}"
        raise
    except BaseException as error:
        error.__traceback__ = users_part(error.__traceback__)
        exit_code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        account = "raised:\n" + "".join(traceback.format_exception(error)).rstrip()
        # Show it before our finishing. Then let Python end as it would have, by SIGINT after Ctrl-C.
        show, sys.excepthook = sys.excepthook, lambda *exception: None
        show(type(error), error, error.__traceback__)
        raise
    finally:
        with suppress_and_log("cannot flush the output"):
            sys.stdout.flush()
        session.end(exit_code, account)


if __name__ == "__main__":
    _keep_alive = sys.modules[__name__]  # The script's `__main__` takes this one's place.
    main(*sys.argv[1:])
