"""Training across the workers of a Dask cluster, measured on each. See docs/dask.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from itwin_profile.errors import import_extra

if TYPE_CHECKING:
    from itwin_profile.integrations.dask.classifier import NeuralNetClassifier
    from itwin_profile.integrations.dask.data import TorchDataLoader
    from itwin_profile.integrations.dask.environment import DaskClusterEnvironment
    from itwin_profile.integrations.dask.failures import RankError, WorkerLostError
    from itwin_profile.integrations.dask.launch import JobResults, run_dask_clustered
    from itwin_profile.integrations.dask.placement import RankInfo
    from itwin_profile.integrations.dask.relay import report_progress

__all__ = [
    "DaskClusterEnvironment",
    "JobResults",
    "NeuralNetClassifier",
    "RankError",
    "RankInfo",
    "TorchDataLoader",
    "WorkerLostError",
    "report_progress",
    "run_dask_clustered",
]

# Each name's module, and what that imports. Lightning alone takes seconds, and not every job uses it.
_HOMES: dict[str, tuple[str, ...]] = {
    "DaskClusterEnvironment": ("environment", "lightning"),
    "JobResults": ("launch", "distributed"),
    "NeuralNetClassifier": ("classifier", "distributed", "lightning", "sklearn"),
    "RankError": ("failures",),
    "RankInfo": ("placement",),
    "TorchDataLoader": ("data", "distributed", "lightning"),
    "WorkerLostError": ("failures",),
    "report_progress": ("relay",),
    "run_dask_clustered": ("launch", "distributed"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, *dependencies = _HOMES[name]
    for dependency in dependencies:
        import_extra(dependency, "dask")
    return getattr(import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
