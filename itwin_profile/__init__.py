"""How busy were my GPUs, what energy did they use, and why were they idle?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from itwin_profile.monitor import GPUMonitor
    from itwin_profile.monitor.decorator import measure_gpu_utilization
    from itwin_profile.monitor.phases import phase, step
    from itwin_profile.monitor.snapshots import get_gpu_stats, take_snapshots
    from itwin_profile.sampler.main import profile_gpu_utilization

__version__ = "0.2.0"
__all__ = [
    "GPUMonitor",
    "get_gpu_stats",
    "measure_gpu_utilization",
    "phase",
    "profile_gpu_utilization",
    "step",
    "take_snapshots",
]

# Loaded on first use: the trainer and the sampler each need only their own half of the package.
_HOMES = {
    "GPUMonitor": "monitor.gpu_monitor",
    "get_gpu_stats": "monitor.snapshots",
    "measure_gpu_utilization": "monitor.decorator",
    "phase": "monitor.phases",
    "profile_gpu_utilization": "sampler.main",
    "step": "monitor.phases",
    "take_snapshots": "monitor.snapshots",
}


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext itwin_profile` calls. It adds the cell magic `%%gpu_profile`."""
    shell.register_magics(import_module(f"{__name__}.integrations.ipython").ProfileMagics)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
