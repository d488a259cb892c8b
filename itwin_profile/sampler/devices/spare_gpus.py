"""Watches the visible GPUs that a rank does not use, or not yet."""

import time
from collections.abc import Iterable

from itwin_profile.backends.base import Device, GPUBackend, Sensor, listed_processes, read_or_none
from itwin_profile.sampler.event_log import EventLog

LOOK_PERIOD_S = 0.5  # A GPU that the job takes up later loses at most this much of its idle time.


class SpareGPUs:
    """Records which of them stay idle, and knows until when each was."""

    def __init__(self, event_log: EventLog) -> None:
        self._event_log = event_log
        self._idle_until: dict[Device, float] = {}
        self.seen_busy: set[Device] = set()
        self._not_spare: set[Device] = set()

    def idle_until(self, device: Device) -> float | None:
        return self._idle_until.get(device)

    def look(self, backend: GPUBackend, devices: Iterable[Device]) -> bool:
        """Read the utilisation of those that have been idle so far. False if there are none."""
        watched = [device for device in devices if device not in self.seen_busy]
        for device in watched:
            if read_or_none(backend, device, Sensor.UTILIZATION) == 0:
                self._idle_until[device] = time.monotonic()
            else:
                self.seen_busy.add(device)
        return bool(watched)

    def survey(self, backend: GPUBackend, devices: Iterable[Device]) -> None:
        """Record those that nobody uses, after a `look`."""
        for device in set(devices) - self._not_spare:
            if device in self.seen_busy or listed_processes(backend, device):
                self.rule_out([device])
            else:
                self._event_log.unused(device, read_or_none(backend, device, Sensor.POWER), is_idle=True)

    def rule_out(self, devices: Iterable[Device]) -> None:
        """These are in use, or the script has passed them over on purpose."""
        for device in devices:
            self._not_spare.add(device)
            self._event_log.unused(device, None, is_idle=False)
