"""Adds our callbacks to every Lightning and Hugging Face `Trainer` that the script builds."""

import functools
import re
from importlib import import_module
from typing import Any

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.hooks.library_calls import LIGHTNING_TRAINERS, TRANSFORMERS_TRAINER, Function, wrap
from itwin_profile.launch.config import LaunchConfig

_SERVER_START_TIMEOUT_S = 120


def follow_trainers(plan: LaunchConfig) -> None:
    for call in LIGHTNING_TRAINERS:
        wrap(call, functools.partial(_with_lightning_callbacks, call.module.removesuffix(".trainer.trainer"), plan))
    wrap(TRANSFORMERS_TRAINER, _with_transformers_callback)


def _with_lightning_callbacks(package: str, plan: LaunchConfig, build: Function) -> Function:
    @functools.wraps(build)
    def build_measured(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if plan.num_nodes is not None:
            kwargs.update(num_nodes=plan.num_nodes, devices=plan.nproc_per_node)
            if isinstance(strategy := kwargs.get("strategy"), str):  # torchrun has made the processes.
                kwargs["strategy"] = re.sub(r"^ddp_(spawn|fork|notebook)", "ddp", strategy)
        build(trainer, *args, **kwargs)
        with suppress_and_warn("this Trainer gets no callback"):
            from itwin_profile.integrations.lightning import GPUMonitorCallback
            from itwin_profile.launch.fit_results import ResultCallback

            _add_once(trainer, GPUMonitorCallback)
            if plan.mailbox is not None:
                _add_once(trainer, ResultCallback, plan.mailbox)
        if plan.sanity_serving:  # Asked for, so its failure is the script's.
            from itwin_profile.launch.nodes import free_port

            validator = import_module(f"{package}.serve").ServableModuleValidator
            _add_once(trainer, validator, port=free_port(), timeout=_SERVER_START_TIMEOUT_S)

    return build_measured


def _add_once(trainer: Any, kind: type, *args: Any, **kwargs: Any) -> None:
    callbacks = trainer.callbacks
    if not any(isinstance(callback, kind) for callback in callbacks):  # Lightning keeps the checkpoints last.
        callbacks.insert(len(callbacks) - len(trainer.checkpoint_callbacks), kind(*args, **kwargs))


def _with_transformers_callback(build: Function) -> Function:
    @functools.wraps(build)
    def build_measured(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        with suppress_and_warn("this Trainer gets no callback"):
            from itwin_profile.integrations.transformers import GPUMonitorCallback

            if not any(isinstance(callback, GPUMonitorCallback) for callback in trainer.callback_handler.callbacks):
                trainer.add_callback(GPUMonitorCallback())

    return build_measured
