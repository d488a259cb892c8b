"""Asks the drivers, the host and the tracker what they offer."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from itwin_profile.backends.base import Device, GPUBackend
from itwin_profile.backends.host import RaplMeter
from itwin_profile.backends.registry import DRIVERS, open_backend
from itwin_profile.backends.selection import select_devices
from itwin_profile.common.log import log_error
from itwin_profile.common.ranks import discover_rank
from itwin_profile.common.redaction import describe, redact
from itwin_profile.errors import NoGPUError
from itwin_profile.loggers import MLFlowLogger
from itwin_profile.loggers.mlflow.target import SQLITE
from itwin_profile.settings import Settings

_TRACKER_TIMEOUT_S = 30.0


class Check(NamedTuple):
    """One line of `doctor`'s output."""

    section: str
    passed: bool | None  # None: not there, which is no fault
    text: str


def run_checks(settings: Settings, tracking_uri: str | None) -> Iterator[Check]:
    for name in DRIVERS if settings.backend == "auto" else [settings.backend]:
        own = replace(settings, backend=name)
        is_wanted = settings.backend != "auto"
        yield from _bounded(f"Backend {name}", 2 * settings.start_timeout, lambda s: _backend(s, own, is_wanted))  # noqa: B023
    yield from _bounded("Host", settings.start_timeout, lambda section: _host(section, settings))
    yield from _bounded("Tracker", _TRACKER_TIMEOUT_S, lambda section: _tracker(section, tracking_uri))


def _bounded(section: str, timeout_s: float, checks: Callable[[str], Iterator[Check]]) -> list[Check]:
    """A hung driver or tracker is a diagnosis too."""
    found: list[Check] = []

    def run() -> None:
        try:
            found.extend(checks(section))
        except Exception as error:
            log_error(f"{section} failed", error)
            found.append(Check(section, False, describe(error)))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout_s)
    return [*found, Check(section, False, f"no answer in {timeout_s:g} s")] if thread.is_alive() else found


def _backend(section: str, settings: Settings, is_wanted: bool) -> Iterator[Check]:
    try:
        backend = open_backend(settings)
    except NoGPUError as error:
        yield Check(
            section, False if is_wanted else None, f"no GPU: {str(error).removeprefix(settings.backend + ': ')}"
        )
        return
    visible, rank = backend.visible_devices(), discover_rank()
    simulated = " (SIMULATED: the readings are made up)" if backend.simulated else ""
    count = f"{len(visible)} of {max(len(backend.all_devices()), len(visible))} device(s) visible"
    yield Check(section, True, f"driver {backend.driver_version() or 'version unknown'}, {count}{simulated}")
    if doubt := backend.order_doubt():
        yield Check(section, None, f"the order below is a guess until CUDA is up: {doubt}")
    for position, device in enumerate(visible):
        title = f"local rank {position} reads GPU {device.index}: {device.name} {device.uuid}"
        yield Check(section, bool(device.uuid), title + (f" (shared: {device.shared})" if device.shared else ""))
        if device.uuid:
            yield from _sensors(section, backend, device)
    if visible:
        (own,) = select_devices(rank, visible).devices
        place = f"rank {rank.global_rank} of {rank.world_size}, local rank {rank.local_rank}"
        yield Check(section, True, f"this process is {place}, and would read GPU {own.index}")
    backend.close()


def _sensors(section: str, backend: GPUBackend, device: Device) -> Iterator[Check]:
    if backend.settings.extra_metrics:  # Activity is the difference of two readings.
        backend.read_status(device)
        time.sleep(0.15)
    reading, status = backend.read(device), backend.read_status(device)
    values = {**vars(reading), **vars(status)}
    answers = [f"{name}={value:,.0f}" for name, value in values.items() if isinstance(value, int | float)]
    yield Check(section, bool(answers), "  " + (" ".join(answers) or "no sensor answers"))
    for sensor, reason in {**reading.problems, **status.problems}.items():
        yield Check(section, None, f"  no {sensor}: {reason}")


def _host(section: str, settings: Settings) -> Iterator[Check]:
    rapl = RaplMeter()
    has_energy = rapl.read() is not None
    yield Check(section, has_energy or None, "CPU energy (RAPL)" if has_energy else f"no CPU energy: {rapl.problem}")
    folder = next(folder for folder in (Path(settings.savedir), *Path(settings.savedir).parents) if folder.exists())
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    yield Check(
        section, is_writable, f"recordings go to {settings.savedir}" + ("" if is_writable else ": not writable")
    )


def _tracker(section: str, tracking_uri: str | None) -> Iterator[Check]:
    from itwin_profile.loggers.mlflow.client import configure_own_process, connect

    uri = MLFlowLogger(tracking_uri=tracking_uri).tracking_uri
    if uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE)).exists():
        yield Check(section, None, f"the first run will make the store {uri}")
        return
    configure_own_process(uri)
    connect(uri).experiment_names()
    yield Check(section, True, f"MLflow answers at {redact(uri)}")
