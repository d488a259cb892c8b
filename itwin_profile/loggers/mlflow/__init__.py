"""MLflow: the logger, the choice of a run, the runs of a job, and the clients."""

from itwin_profile.loggers.mlflow.logger import MLFlowLogger

__all__ = ["MLFlowLogger"]
