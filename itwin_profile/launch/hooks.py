"""This process's session, and the calls into torch and MLflow which show that the process trains, and as which rank."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from itwin_profile.common.imports import after_import
from itwin_profile.common.log import suppress_and_warn
from itwin_profile.common.ranks import Rank, discover_rank, is_ray_worker, rank_in_group
from itwin_profile.launch.config import LaunchConfig, entry_environment
from itwin_profile.launch.exits import Exit, call_at_exit
from itwin_profile.launch.trainers import follow_trainers

if TYPE_CHECKING:
    from itwin_profile.launch.session import ScriptSession

_LAUNCHERS = {
    "torch.multiprocessing.spawn": "start_processes",
    "ray.train.v2.api.data_parallel_trainer": "DataParallelTrainer.__init__",
    "ray.train.data_parallel_trainer": "DataParallelTrainer.__init__",
    "ray.tune.trainable.function_trainable": "wrap_function",
}
_session: "ScriptSession | None" = None
_is_installed = False
_has_stepped = False


def install(plan: LaunchConfig) -> None:
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    os.register_at_fork(after_in_child=_forget_session)
    follow_trainers(plan)
    after_import("torch", lambda torch: os.environ.update(entry_environment()))  # Its launchers start Python.
    after_import("torch.distributed.distributed_c10d", _follow_process_groups)
    after_import("torch.optim.optimizer", _follow_optimizers)
    after_import("mlflow.tracking.fluent", _follow_runs)
    for name, path in _LAUNCHERS.items():
        after_import(name, functools.partial(_follow_launcher, path))


def begin(is_root: bool = False, is_training: bool = False, rank: Rank | None = None) -> None:
    """Measure from now until the process exits, unless it is measured already."""
    with suppress_and_warn("this process is not measured"):
        if _session is None and _may_begin():
            call_at_exit(open_session(is_root, is_training, rank).end)


def open_session(is_root: bool, is_training: bool, rank: Rank | None = None) -> "ScriptSession":
    global _session
    from itwin_profile.launch.session import ScriptSession

    _session = ScriptSession(LaunchConfig.from_environment(), is_root)
    _session.measure(rank or discover_rank(), is_training)
    return _session


@contextmanager
def measured(rank: Rank | None) -> Iterator[None]:
    """For a function that a launcher runs as a rank or a trial, in a process that may live on, or be killed."""
    install(LaunchConfig.from_environment())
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
    import threading

    data, monitor = sys.modules.get("torch.utils.data"), sys.modules.get("itwin_profile.monitor")
    is_loader_worker = getattr(data, "get_worker_info", lambda: None)() is not None
    is_in_pool = threading.get_native_id() != os.getpid() or is_ray_worker()
    return not (is_loader_worker or is_in_pool or (monitor and monitor.running_call()))


def _forget_session() -> None:
    global _session, _has_stepped
    _session, _has_stepped = None, False


def _follow_process_groups(c10d: ModuleType) -> None:
    init = c10d.init_process_group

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

    vars(c10d)["init_process_group"] = init_and_tell


def _from(arguments: dict[str, Any], name: str) -> int:
    given, variable = arguments.get(name), os.environ.get(name.upper(), "")
    return given if isinstance(given, int) and given >= 0 else int(variable) if variable.isdecimal() else -1


def _follow_optimizers(optimizer: ModuleType) -> None:
    torch = sys.modules["torch"]

    def note_first_step(*arguments: object) -> None:
        global _has_stepped
        if not getattr(torch.compiler, "is_compiling", bool)() and not _has_stepped:
            _has_stepped = True
            _note_training()

    optimizer.register_optimizer_step_pre_hook(note_first_step)


def _follow_runs(fluent: ModuleType) -> None:
    """Asking from our thread would not do: the active run is per thread, and may be brief."""
    start_run, end_run = fluent.start_run, fluent.end_run
    opened_session: list[str] = []  # the run whose start began the session

    @functools.wraps(start_run)
    def start_and_tell(*args: Any, **kwargs: Any) -> Any:
        run, had_session = start_run(*args, **kwargs), _session is not None
        begin()
        with suppress_and_warn("cannot join the script's MLflow run"):
            if _session is not None:
                opened_session[:] = opened_session if had_session else [run.info.run_id]
                _session.open_run(run.info.run_id)
        return run

    @functools.wraps(end_run)
    def tell_and_end(*args: Any, **kwargs: Any) -> Any:
        with suppress_and_warn("cannot follow the script's MLflow run"):
            if _session is not None and (run := fluent.active_run()) is not None:
                _session.close_run(run.info.run_id)
                if run.info.run_id in opened_session and _is_pool_worker():  # It may be killed after its last trial.
                    _session.end(Exit())
                    _forget_session()
        return end_run(*args, **kwargs)

    vars(fluent).update(start_run=start_and_tell, end_run=tell_and_end)


def _is_pool_worker() -> bool:
    return sys.modules["multiprocessing"].parent_process() is not None


def _follow_launcher(path: str, module: ModuleType) -> None:
    """`path` names a function or method that runs one of the script's functions in other processes."""
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, module)
    launch = getattr(owner, name)

    @functools.wraps(launch)
    def launch_measured(*args: Any, **kwargs: Any) -> Any:
        with suppress_and_warn("the ranks that the script starts are not measured"):
            from itwin_profile.launch.functions import with_measured_function

            args, kwargs = with_measured_function(launch, args, kwargs)
        return launch(*args, **kwargs)

    setattr(owner, name, launch_measured)
