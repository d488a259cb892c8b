"""`get_gpu_stats` and `take_snapshots`. Neither raises for a driver's fault, nor waits beyond `start_timeout`."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from itwin_profile.backends.registry import check_backend
from itwin_profile.backends.snapshots import IDLE_EXIT_S, HostSnapshot, Snapshot, SnapshotReply, SnapshotRequest, serve
from itwin_profile.backends.visibility import visibility
from itwin_profile.common.log import warn_once
from itwin_profile.common.ranks import discover_rank
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.monitor.helper_process import HelperProcess
from itwin_profile.monitor.torch_devices import TorchDevices
from itwin_profile.recording.metrics import METRICS, logged_values
from itwin_profile.recording.samples import Row, or_absent
from itwin_profile.settings import Settings

_PAUSE_AFTER_FAULT_S = 10.0  # A loop that asks at every step must not pay for a hung driver each time.


class _Client:
    """One process's connection to its helper, which it starts again after a fault."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader: HelperProcess | None = None
        self._made_for: object = None
        self._asked_at = self._paused_until = 0.0
        self._torch_devices = TorchDevices()
        self.has_read_cpu = False

    def ask(self, settings: Settings, only_in_use: bool) -> SnapshotReply:
        request = SnapshotRequest(discover_rank(), self._torch_devices.look(), only_in_use)
        with self._lock:
            if time.monotonic() >= self._paused_until:
                answer: SnapshotReply | None = None
                try:
                    with suppress(OSError, EOFError):
                        reader = self._reader_for(settings)
                        reader.send(request)
                        answer = reader.receive(settings.start_timeout)
                finally:
                    if answer is None:  # Also after Ctrl-C, or its late answer would be taken for the next.
                        self._close()
                if answer is not None:
                    return answer
                self._paused_until = time.monotonic() + _PAUSE_AFTER_FAULT_S
        return SnapshotReply([], [], "the GPU driver does not answer")

    def _reader_for(self, settings: Settings) -> HelperProcess:
        if (settings, visibility()) != self._made_for or time.monotonic() - self._asked_at > 0.9 * IDLE_EXIT_S:
            self._close()
        self._reader = self._reader or HelperProcess("reader", serve, settings, os.getpid())
        self._made_for, self._asked_at = (settings, visibility()), time.monotonic()
        return self._reader

    def _close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None


_clients: dict[int, _Client] = {}  # by process id: a forked child needs its own


def _client() -> _Client:
    return _clients.get(os.getpid()) or _clients.setdefault(os.getpid(), _Client())


def _ask(settings: dict[str, Any], only_in_use: bool) -> SnapshotReply:
    checked = Settings.resolve(settings)
    check_backend(checked)
    return _client().ask(checked, only_in_use)


def get_gpu_stats(**settings: Any) -> dict[str, float]:
    """This process's GPUs now, under the keys that the loggers get. Empty, with one warning, if there is none."""
    devices, _, problem = _ask(settings, only_in_use=True)
    if problem or not devices:
        warn_once(problem or "the GPU does not answer")
        return {}
    rows = []
    for device in devices:
        readings = {**vars(device), "throttle": device.throttled}
        columns: dict[str, Any] = {metric.column: or_absent(readings.get(metric.column)) for metric in METRICS}
        rows.append(Row(0.0, device=device.ordinal, **columns))
    return {**logged_values([rows]), **({"gpu_simulated": 1.0} if devices[0].simulated else {})}


def take_snapshots(**settings: Any) -> Snapshot:
    """The host, every visible GPU, and the processes on each."""
    client, memory, cpu_percent = _client(), psutil.virtual_memory(), psutil.cpu_percent()
    host = HostSnapshot(
        socket.gethostname(),
        cpu_percent if client.has_read_cpu else None,  # The first call has nothing to compare with.
        (memory.total - memory.available) / BYTES_PER_MIB,
        memory.total / BYTES_PER_MIB,
    )
    client.has_read_cpu = True
    return Snapshot(host, *_ask(settings, only_in_use=False))
