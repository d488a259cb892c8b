"""Finds a backend by name, or by trying the drivers."""

from importlib import import_module
from typing import Any

from itwin_profile.backends.base import GPUBackend
from itwin_profile.errors import ConfigError, NoGPUError, did_you_mean
from itwin_profile.settings import Settings

ENTRY_POINT_GROUP = "itwin_profile.backends"
# A backend's name is that of its module. "auto" tries the drivers, in this order.
DRIVERS = {"nvidia": "NvidiaBackend", "amd": "AMDBackend"}
_BUILT_IN = {**DRIVERS, "dcgm": "DCGMBackend", "simulated": "SimulatedBackend", "demo": "DemoBackend"}


def check_backend(settings: Settings) -> None:
    """Refuse an unknown name or unusable settings before training starts, without asking any driver or server."""
    if settings.backend == "dcgm":
        _backend_class("dcgm")(settings)
    elif settings.backend not in (known := ["auto", *_BUILT_IN]) and settings.backend not in _plug_ins():
        hint = did_you_mean(settings.backend, [*known, *_plug_ins()])
        raise ConfigError(f"backend '{settings.backend}' is unknown. {hint}")


def open_backend(settings: Settings) -> GPUBackend:
    """Raises `NoGPUError`, with each driver's reason, if none answers."""
    check_backend(settings)
    reasons = []
    for name in DRIVERS if settings.backend == "auto" else [settings.backend]:
        try:
            backend: GPUBackend = _backend_class(name).from_settings(settings)
        except NoGPUError as error:
            reasons.append(f"{name}: {error}")
            continue
        if settings.backend != "auto" or backend.all_devices() or backend.visible_devices():
            return backend
        backend.close()
        reasons.append(f"{name}: the driver lists no GPU that can be read")
    raise NoGPUError("; ".join(reasons))


def detect_gpu_backend() -> GPUBackend:
    """NVIDIA, else AMD. Raises `NoGPUError`, a `RuntimeError`, if neither answers."""
    return open_backend(Settings())


def _backend_class(name: str) -> Any:
    if name in _BUILT_IN:
        return getattr(import_module(f"itwin_profile.backends.{name}"), _BUILT_IN[name])
    return _plug_ins()[name].load()


def _plug_ins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
