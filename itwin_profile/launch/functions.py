"""Measures a function that `torch.multiprocessing` or Ray runs as a rank or a trial, in the process that runs it."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from itwin_profile.common.ranks import Rank, launcher_rank
from itwin_profile.launch import process

_HANDED_DOWN = ("_ITWIN_PROFILE_", "ITWIN_PROFILE_", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_")
_SECRETS = ("_TOKEN", "_PASSWORD")  # Ray may write a pickled function to disk.


class SpawnedFunction:
    """What `torch.multiprocessing.spawn` calls in each of its processes."""

    def __init__(self, function: Callable[..., Any], process_count: int) -> None:
        self.function, self.process_count = function, process_count
        self._parent: Rank = launcher_rank()
        self._variables = _variables()  # A fork server has those of the time when it started.

    def __call__(self, index: int, *args: Any) -> Any:
        os.environ.update(self._variables)
        with process.measured(self._parent.spawned(index, self.process_count)):
            try:
                return self.function(index, *args)
            except BaseException as error:  # The parent shows this traceback, which is to be as without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise


def with_measured_function(
    launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments for `launch`, but for the function that it is to run."""
    call = inspect.signature(launch).bind(*args, **kwargs)
    if "fn" in call.arguments:
        call.arguments["fn"] = SpawnedFunction(call.arguments["fn"], call.arguments.get("nprocs", 1))
    for name in {"train_loop_per_worker", "train_func"} & call.arguments.keys():
        if not inspect.isgeneratorfunction(call.arguments[name]):
            call.arguments[name] = _for_ray(call.arguments[name], _variables())
    return call.args, call.kwargs


def _for_ray(function: Callable[..., Any], variables: dict[str, str]) -> Callable[..., Any]:
    """Ray reads the function's signature and attributes, and its workers may be on any node."""

    @functools.wraps(function)
    def measured(*args: Any, **kwargs: Any) -> Any:
        return _call_on_ray(function, variables, args, kwargs)

    return measured


def _call_on_ray(function: Callable[..., Any], variables: dict[str, str], args: Any, kwargs: Any) -> Any:
    os.environ.update(variables)
    with process.measured(None):
        return function(*args, **kwargs)


def _variables() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(_HANDED_DOWN) and not name.endswith(_SECRETS))
    return {name: os.environ[name] for name in names if "@" not in os.environ[name] or "URI" not in name}
