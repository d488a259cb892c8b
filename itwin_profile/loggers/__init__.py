"""Destinations for samples and for the trainer's own logging. Each imports its library when opened."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from itwin_profile.loggers.base import Logger
    from itwin_profile.loggers.collection import LoggersCollection
    from itwin_profile.loggers.console import ConsoleLogger
    from itwin_profile.loggers.mlflow import MLFlowLogger
    from itwin_profile.loggers.prometheus import PrometheusLogger
    from itwin_profile.loggers.tensorboard import TensorBoardLogger
    from itwin_profile.loggers.wandb import WandBLogger

__all__ = [
    "ConsoleLogger",
    "Logger",
    "LoggersCollection",
    "MLFlowLogger",
    "PrometheusLogger",
    "TensorBoardLogger",
    "WandBLogger",
]


def __getattr__(name: str) -> Any:
    """Loaded on first use, since training waits while the sampler imports. `XLogger` is in the module `x`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Logger": "base", "LoggersCollection": "collection"}.get(name, name.removesuffix("Logger").lower())
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
