"""Released names, kept importable from where they were."""

from itwin_profile.loggers.mlflow.target import MLflowTarget

__all__ = ["MLflowTarget"]
