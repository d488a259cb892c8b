"""`measure_gpu_utilization`: a `GPUMonitor` around a trainer's method, set up from the trainer's attributes."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast, overload

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.ranks import Rank, discover_rank
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.collection import members
from itwin_profile.loggers.mlflow.target import is_logger
from itwin_profile.monitor import GPUMonitor, running_call
from itwin_profile.settings import Settings, parse_bool

Method = TypeVar("Method", bound=Callable[..., Any])
_ABSENT = object()


@overload
def measure_gpu_utilization(method: Method, /) -> Method: ...
@overload
def measure_gpu_utilization(**settings: Any) -> Callable[[Method], Method]: ...
def measure_gpu_utilization(method: Method | None = None, /, **settings: Any) -> Method | Callable[[Method], Method]:
    """Measure each call of a trainer's method, unless its `measure_gpu_data` is false.

    It reads the trainer's `logger`, `strategy`, `mlflow_worker_run_id` and `mlflow_train_run_id`, where
    these exist. The trainer's `monitor_settings`, which come from YAML, override `settings`.
    """
    if settings:
        Settings.resolve(settings)  # Refuses a wrong one when the class is defined.
    if method is None:
        return functools.partial(measure_gpu_utilization, **settings)
    if not callable(method) or inspect.isgeneratorfunction(method) or inspect.iscoroutinefunction(method):
        raise ConfigError(
            f"measure_gpu_utilization decorates a plain function and takes settings by name, not {method!r}"
        )

    @functools.wraps(method)
    def measured(*args: Any, **kwargs: Any) -> Any:
        trainer = args[0] if args else None
        if not _is_switched_on(trainer):
            return method(*args, **kwargs)
        with _monitor_for(trainer, settings), _itwinai_monitor_off(trainer):
            return method(*args, **kwargs)

    vars(measured)["monitor_settings"] = settings  # for a trainer that resolves them before the call
    return cast(Method, measured)


def _attribute(trainer: Any, name: str, default: Any) -> Any:
    """A function's first argument may be anything, such as a dict that answers for any attribute, or raises."""
    with suppress_and_log(f"the first argument does not tell its {name}"):
        if not isinstance(trainer, Mapping) or name in trainer:
            return getattr(trainer, name, default)
    return default


def _logger_of(trainer: Any) -> Any:
    """Parsed arguments often have a `logger` that only names one."""
    logger = _attribute(trainer, "logger", None)
    return logger if all(map(is_logger, members(logger))) else None


def _is_switched_on(trainer: Any) -> bool:
    try:
        return parse_bool(_attribute(trainer, "measure_gpu_data", True) or False)
    except ValueError as error:
        raise ConfigError(f"measure_gpu_data {error}") from None


def _monitor_for(trainer: Any, settings: dict[str, Any]) -> GPUMonitor:
    strategy = _attribute(trainer, "strategy", None)
    options = {**settings, **(_attribute(trainer, "monitor_settings", None) or {})}
    options.update(
        rank=_rank_of(strategy), strategy=name if isinstance(name := getattr(strategy, "name", None), str) else None
    )
    if (job := _attribute(trainer, "monitored_job", None)) is not None:  # Its logger knows the runs, once they exist.
        options.update(job=job, resolved_settings=_attribute(trainer, "resolved_settings", None))
    else:
        options["run_id"] = _attribute(trainer, "mlflow_worker_run_id", None)
        options["parent_run_id"] = _attribute(trainer, "mlflow_train_run_id", None)
    monitor = GPUMonitor(_logger_of(trainer), **options)
    if _attribute(trainer, "gpu_monitor", _ABSENT) is not _ABSENT and running_call() is None:
        trainer.gpu_monitor = monitor
    return monitor


def _rank_of(strategy: Any) -> Rank:
    rank = discover_rank()
    if strategy is None:
        return rank
    for field, query in (
        ("global_rank", "global_rank"),
        ("local_rank", "local_rank"),
        ("world_size", "global_world_size"),
    ):
        with suppress_and_log(f"the strategy has no {query}"):  # It may not be initialised.
            rank = replace(rank, **{field: int(getattr(strategy, query)())})  # type: ignore[arg-type]
    with suppress_and_log("the strategy has no local_world_size"):
        rank = replace(rank, multi_node=strategy.local_world_size() < rank.world_size)
    return replace(rank, world_size=max(rank.world_size, rank.global_rank + 1))


@contextmanager
def _itwinai_monitor_off(trainer: Any) -> Iterator[None]:
    """itwinai's `train` has a decorator of its own, which would log every sample a second time."""
    if not any(kind.__module__.startswith("itwinai.") for kind in type(trainer).__mro__):
        yield
        return
    switch, trainer.measure_gpu_data = trainer.measure_gpu_data, False
    try:
        yield
    finally:
        trainer.measure_gpu_data = switch
