"""`python -m itwin_profile.launch.worker TARGET [ARGUMENT ...]`: the process in which a script runs."""

import sys


def main(target: str, *arguments: str) -> None:
    # The working directory, whose files must not take the place of the modules that we import.
    first_folder = [] if getattr(sys.flags, "safe_path", False) else [sys.path.pop(0)]
    from itwin_profile.common.exiting import ExitStage, at_exit
    from itwin_profile.common.log import warn
    from itwin_profile.errors import ConfigError
    from itwin_profile.hooks.exits import Exit
    from itwin_profile.launch import process
    from itwin_profile.launch.config import LaunchConfig
    from itwin_profile.launch.program import run_program, users_part

    plan = LaunchConfig.from_environment()
    sys.argv[:] = [target, *arguments]  # The session notes which script it measures.
    try:
        session = process.open_session(is_root=True, is_training=False)
    except ConfigError as error:
        warn(f"error: {error}")
        sys.exit(2)
    process.follow_libraries(LaunchConfig.from_environment())
    at_exit(ExitStage.END_SESSION, session.end)  # The script's threads and children may train on until then.
    sys.path[:0] = first_folder
    try:
        run_program(target, plan.is_module, arguments)
    except BaseException as error:
        error.__traceback__ = users_part(error.__traceback__)
        session.note_ending(Exit.of(error))
        if not isinstance(error, SystemExit):
            # Show it without our frames. Then let Python end as it would have, by SIGINT after Ctrl-C.
            show, sys.excepthook = sys.excepthook, lambda *exception: None
            show(type(error), error, error.__traceback__)
        raise


if __name__ == "__main__":
    _keep_alive = sys.modules[__name__]  # The script's `__main__` takes this one's place.
    main(*sys.argv[1:])
