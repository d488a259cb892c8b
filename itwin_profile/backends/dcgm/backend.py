"""`DCGMBackend`: the GPUs of a cluster behind the interface of a local driver."""

import time

from itwin_profile.backends.base import EXPORTER_PERIOD_S, Device, GPUBackend, Reading, Status
from itwin_profile.backends.dcgm.labels import SeriesFilter
from itwin_profile.backends.dcgm.prometheus import Prometheus, PrometheusError
from itwin_profile.backends.dcgm.reader import DCGMReader, ExporterUpdate
from itwin_profile.errors import NoGPUError
from itwin_profile.settings import Settings

STALE_AFTER_S = 3 * EXPORTER_PERIOD_S
_ASK_EVERY_S = 1.0


class DCGMBackend(GPUBackend):
    """The GPUs that the settings select. A handle is a GPU's UUID.

    `read` gives the exporter's latest update, unless that is stale. The sampler uses `reader`, which dates each one.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.selection = SeriesFilter.from_settings(settings)
        self._prometheus = Prometheus(settings)
        # From further back, or the first repeat of a value that has long stood still would pass for an update.
        self._reader = self.reader(time.time() - 2 * STALE_AFTER_S)
        self._latest: dict[str, ExporterUpdate] = {}
        self._asked_at = 0.0

    @classmethod
    def from_settings(cls, settings: Settings) -> "DCGMBackend":
        """Raises `NoGPUError` if Prometheus does not answer, or nothing matches. The constructor asks nobody."""
        backend = cls(settings)
        try:
            backend._ask()
        except PrometheusError as error:
            raise NoGPUError(str(error)) from None
        if no_match := backend._reader.no_match():
            raise NoGPUError(no_match)
        return backend

    def reader(self, since: float, by_pod: bool = False) -> DCGMReader:
        return DCGMReader(self._prometheus, self.selection, since, by_pod)

    @property
    def man_lib(self) -> None:
        return None

    @property
    def man_type(self) -> str:
        return "dcgm"

    def visible_devices(self) -> list[Device]:
        return [sample.device() for sample in sorted(self._latest.values(), key=lambda sample: sample.place)]

    def get_visible_gpu_ids(self) -> list[int]:
        """Positions, since the GPUs of several nodes repeat their indices."""
        return list(range(len(self._latest)))

    def get_handle_by_id(self, gpu_id: int) -> str:
        return self.visible_devices()[gpu_id].uuid

    def get_handle_by_uuid(self, gpu_uuid: str) -> str:
        return self._latest[gpu_uuid].place.uuid

    def get_gpu_utilization(self, handle: str) -> float:
        reading = self._current(handle).reading
        return _required(reading.utilization_percent, reading, "utilization")

    def get_gpu_power_usage(self, handle: str) -> float:
        reading = self._current(handle).reading
        return _required(reading.power_W, reading, "power")

    def read(self, device: Device) -> Reading:
        try:
            return self._current(device.uuid).reading
        except PrometheusError as error:
            return Reading(problems=dict.fromkeys(("energy", "power", "utilization"), str(error)))

    def read_status(self, device: Device) -> Status:
        try:
            return self._current(device.uuid).status
        except PrometheusError as error:
            return Status(problems=dict.fromkeys(("memory", "temperature"), str(error)))

    def _current(self, uuid: str) -> ExporterUpdate:
        if time.monotonic() - self._asked_at >= _ASK_EVERY_S:
            self._ask()
        sample = self._latest[uuid]
        if time.time() - sample.unix_time > STALE_AFTER_S:
            raise PrometheusError(f"the exporter's values have not changed for over {STALE_AFTER_S:.0f} s")
        return sample

    def _ask(self) -> None:
        self._latest.update({sample.place.uuid: sample for page in self._reader.pages(time.time()) for sample in page})
        self._asked_at = time.monotonic()


def _required(value: float | None, reading: Reading, sensor: str) -> float:
    if value is None:
        raise PrometheusError(f"no {sensor}: {reading.problems[sensor]}")
    return value
