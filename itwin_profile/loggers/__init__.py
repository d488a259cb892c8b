"""Destinations for samples and for the trainer's own logging. Each imports its library when opened."""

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
