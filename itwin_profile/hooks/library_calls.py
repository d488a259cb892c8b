"""The functions of other libraries that we wrap, since they offer no hook. Each stays wrapped once it is."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from itwin_profile import hooks
from itwin_profile.hooks.imports import after_import

Function = Callable[..., Any]


class LibraryCall(NamedTuple):
    """A function or method, and the name in `disabled_hooks` that leaves it alone."""

    hook: str
    module: str
    path: str


FETCH_BATCH = LibraryCall("loaders", "torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
DRAW_INDICES = LibraryCall("loaders", "torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index")
SET_LOADER_OPTION = LibraryCall("loaders", "torch.utils.data.dataloader", "DataLoader.__setattr__")
GENERATE = LibraryCall("generation", "transformers.generation.utils", "GenerationMixin.generate")
OPEN_CHECKPOINT = LibraryCall("checkpoints", "torch.serialization", "_open_zipfile_writer")
LOADER_WORKER = LibraryCall("loaders", "torch.utils.data.dataloader", "_utils.worker._worker_loop")
BEGIN_CAPTURE = LibraryCall("cuda_graphs", "torch.cuda.graphs", "CUDAGraph.capture_begin")
END_CAPTURE = LibraryCall("cuda_graphs", "torch.cuda.graphs", "CUDAGraph.capture_end")
REPLAY_GRAPH = LibraryCall("cuda_graphs", "torch.cuda.graphs", "CUDAGraph.replay")
INIT_PROCESS_GROUP = LibraryCall("process_groups", "torch.distributed.distributed_c10d", "init_process_group")
START_RUN = LibraryCall("mlflow_runs", "mlflow.tracking.fluent", "start_run")
CREATE_RUN = LibraryCall("mlflow_runs", "mlflow.tracking.client", "MlflowClient.create_run")
END_RUN = LibraryCall("mlflow_runs", "mlflow.tracking.client", "MlflowClient.set_terminated")
LAUNCHERS = (
    LibraryCall("launchers", "torch.multiprocessing.spawn", "start_processes"),
    LibraryCall("launchers", "ray.train.v2.api.data_parallel_trainer", "DataParallelTrainer.__init__"),
    LibraryCall("launchers", "ray.train.data_parallel_trainer", "DataParallelTrainer.__init__"),
    LibraryCall("launchers", "ray.tune.trainable.function_trainable", "wrap_function"),
)
LIGHTNING_TRAINERS = (
    LibraryCall("trainers", "lightning.pytorch.trainer.trainer", "Trainer.__init__"),
    LibraryCall("trainers", "pytorch_lightning.trainer.trainer", "Trainer.__init__"),
)
TRANSFORMERS_TRAINER = LibraryCall("trainers", "transformers.trainer", "Trainer.__init__")


def wrap(call: LibraryCall, make_wrapper: Callable[[Function], Function]) -> None:
    """Put `make_wrapper(original)` in the original's place, now or when the program imports its module."""

    def replace(module: ModuleType) -> None:
        *owners, name = call.path.split(".")
        owner = functools.reduce(getattr, owners, module)
        setattr(owner, name, make_wrapper(getattr(owner, name)))

    if call.hook not in hooks.disabled:
        after_import(call.module, replace)
