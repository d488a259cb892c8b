"""This process's session, and the calls into torch and MLflow which show that the process trains, and as which rank."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from itwin_profile.common.exiting import ExitStage, at_exit
from itwin_profile.common.log import suppress_and_warn
from itwin_profile.common.ranks import Rank, discover_rank, is_ray_worker, rank_in_group
from itwin_profile.hooks import exits, library_calls, optimizers
from itwin_profile.hooks.exits import Exit
from itwin_profile.hooks.imports import after_import
from itwin_profile.hooks.library_calls import Function, wrap
from itwin_profile.launch.config import LaunchConfig, entry_environment
from itwin_profile.launch.trainers import follow_trainers

if TYPE_CHECKING:
    from itwin_profile.launch.session import ScriptSession

_session: "ScriptSession | None" = None
_is_installed = False
_has_stepped = False
_this_thread = threading.local()  # `is_starting_run`, while it is inside `mlflow.start_run`
_run_of_session: str | None = None  # the run whose start began the session


def follow_libraries(plan: LaunchConfig) -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    os.register_at_fork(after_in_child=_forget_session)
    follow_trainers(plan)
    after_import("torch", lambda torch: os.environ.update(entry_environment()))  # Its launchers start Python.
    optimizers.on_step(_note_first_step)
    wrap(library_calls.INIT_PROCESS_GROUP, _noting_rank)
    wrap(library_calls.START_RUN, _noting_started_run)
    wrap(library_calls.CREATE_RUN, _noting_created_run)
    wrap(library_calls.END_RUN, _noting_ended_run)
    for launcher in library_calls.LAUNCHERS:
        wrap(launcher, _measuring_its_function)


def begin(is_root: bool = False, is_training: bool = False, rank: Rank | None = None) -> None:
    """Measure from now until the process exits, unless it is measured already."""
    with suppress_and_warn("this process is not measured"):
        if _session is None and _may_begin():
            session = open_session(is_root, is_training, rank)
            exits.follow_script()
            at_exit(ExitStage.END_SESSION, lambda: session.end(exits.current_exit()))


def open_session(is_root: bool, is_training: bool, rank: Rank | None = None) -> "ScriptSession":
    global _session
    from itwin_profile.launch.session import ScriptSession

    _session = ScriptSession(LaunchConfig.from_environment(), is_root)
    _session.measure(rank or discover_rank(), is_training)
    exits.before_os_exit(_end_at_once)
    return _session


@contextmanager
def measured(rank: Rank | None) -> Iterator[None]:
    """For a function that a launcher runs as a rank or a trial, in a process that may live on, or be killed."""
    follow_libraries(LaunchConfig.from_environment())
    own = None
    with suppress_and_warn("this process is not measured"):
        if _session is None:
            own = open_session(is_root=False, is_training=True, rank=rank)
        else:
            _session.measure(rank or discover_rank(), is_training=True)
    try:
        yield
    finally:
        if own is not None:
            own.end(Exit.of(sys.exc_info()[1]))
            _forget_session()


def _note_training(rank: Rank | None = None) -> None:
    with suppress_and_warn("this process is not measured"):
        if _session is None:
            begin(is_training=True, rank=rank)
        else:
            _session.measure(rank, is_training=True)


def _may_begin() -> bool:
    """A pool of threads or of Ray's workers outlives its tasks. A DataLoader's worker is part of its rank."""
    data, monitor = sys.modules.get("torch.utils.data"), sys.modules.get("itwin_profile.monitor")
    is_loader_worker = getattr(data, "get_worker_info", lambda: None)() is not None
    is_in_pool = threading.get_native_id() != os.getpid() or is_ray_worker()
    return not (is_loader_worker or is_in_pool or (monitor and monitor.running_call()))


def _forget_session() -> None:
    global _session, _has_stepped
    _session, _has_stepped = None, False


def _end_at_once(ending: Exit) -> None:
    if _session is not None:
        _session.end(ending, is_hurried=True)


def _noting_rank(init: Function) -> Function:
    @functools.wraps(init)
    def init_and_tell(*args: Any, **kwargs: Any) -> Any:
        # Also before, since the call waits for the other ranks to start.
        given = {**dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args, strict=False)), **kwargs}
        rank, size = (_from(given, name) for name in ("rank", "world_size"))
        if 0 <= rank < size and given.get("backend") != "fake":
            _note_training(rank_in_group(rank, size))
        result = init(*args, **kwargs)
        if given.get("backend") != "fake":
            _note_training(discover_rank())
        return result

    return init_and_tell


def _from(arguments: dict[str, Any], name: str) -> int:
    given, variable = arguments.get(name), os.environ.get(name.upper(), "")
    return given if isinstance(given, int) and given >= 0 else int(variable) if variable.isdecimal() else -1


def _note_first_step(optimizer: object) -> None:
    global _has_stepped
    if not _has_stepped and (_session is not None or _may_begin()):
        _has_stepped = True
        _note_training()


def _noting_started_run(start_run: Function) -> Function:
    """Asking from our thread would not do: the active run is per thread, and may be brief."""

    @functools.wraps(start_run)
    def start_and_tell(*args: Any, **kwargs: Any) -> Any:
        _this_thread.is_starting_run = True
        try:
            run = start_run(*args, **kwargs)
        finally:
            _this_thread.is_starting_run = False
        _open_run(run, client=None)
        return run

    return start_and_tell


def _noting_created_run(create_run: Function) -> Function:
    @functools.wraps(create_run)
    def create_and_tell(client: Any, *args: Any, **kwargs: Any) -> Any:
        run = create_run(client, *args, **kwargs)
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("itwin_profile.")
        if not is_ours and not getattr(_this_thread, "is_starting_run", False):
            _open_run(run, client)
        return run

    return create_and_tell


def _open_run(run: Any, client: Any) -> None:
    global _run_of_session
    had_session = _session is not None
    begin()
    with suppress_and_warn("cannot join the script's MLflow run"):
        if _session is not None:
            _run_of_session = _run_of_session if had_session else run.info.run_id
            _session.open_run(run, client)


def _noting_ended_run(set_terminated: Function) -> Function:
    @functools.wraps(set_terminated)
    def tell_and_end(client: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        with suppress_and_warn("cannot follow the script's MLflow run"):
            if _session is not None:
                _session.close_run(run_id)
                if run_id == _run_of_session and _is_pool_worker():  # It may be killed after its last trial.
                    _session.end(Exit())
                    _forget_session()
        return set_terminated(client, run_id, *args, **kwargs)

    return tell_and_end


def _is_pool_worker() -> bool:
    return sys.modules["multiprocessing"].parent_process() is not None


def _measuring_its_function(launch: Function) -> Function:
    """`launch` runs one of the script's functions in other processes."""

    @functools.wraps(launch)
    def launch_measured(*args: Any, **kwargs: Any) -> Any:
        with suppress_and_warn("the ranks that the script starts are not measured"):
            from itwin_profile.launch.functions import with_measured_function

            args, kwargs = with_measured_function(launch, args, kwargs)
        return launch(*args, **kwargs)

    return launch_measured
