"""The keys of itwinai's trainer that have no effect here, and why."""

from collections.abc import Iterable

from itwin_profile.common.arithmetic import grouped
from itwin_profile.common.log import warn

_RAY = "this trainer does not start Ray or search for hyperparameters"
_PROFILER = "this trainer does not run torch.profiler"
_HOROVOD = "this trainer has no Horovod"

ARGUMENTS = {
    "ray_scaling_config": _RAY,
    "ray_tune_config": _RAY,
    "ray_run_config": _RAY,
    "ray_search_space": _RAY,
    "ray_torch_config": _RAY,
    "ray_data_config": _RAY,
    "ray_horovod_config": _RAY,
    "time_ray": _RAY,
    "enable_torch_profiling": _PROFILER,
    "store_torch_profiling_traces": _PROFILER,
    "profiling_wait_epochs": _PROFILER,
    "profiling_warmup_epochs": _PROFILER,
    "measure_epoch_time": "epoch_time_s is always logged",
    "initial_best_validation_metric": "the best model is the one with the lowest validation loss",
    "disable_tqdm": "use progress_bar",
    "name": "use run_name",
}
OF_RAY = [name for name, reason in ARGUMENTS.items() if reason == _RAY]
CONFIG_KEYS = {"fp16_allreduce": _HOROVOD, "use_adasum": _HOROVOD, "gradient_predivide_factor": _HOROVOD}
STRATEGIES = {"horovod": _HOROVOD, "deepspeed": "this trainer has no DeepSpeed"}


def warn_of(keys: Iterable[str]) -> None:
    reasons = {**ARGUMENTS, **CONFIG_KEYS}
    for reason, same in grouped(keys, lambda key: reasons[key]).items():
        warn(f"itwinai's {', '.join(same)} will have no effect: {reason}")
