"""The GPUs that this rank uses, as Prometheus has them. No fault of the server ends the sampling."""

import threading
import time
from dataclasses import replace
from pathlib import Path

from itwin_profile.backends.dcgm import DCGMBackend
from itwin_profile.backends.dcgm.backend import STALE_AFTER_S
from itwin_profile.backends.dcgm.labels import this_pod
from itwin_profile.backends.dcgm.reader import DCGMReader, ExporterUpdate
from itwin_profile.backends.selection import TorchDevice, bare_uuid, select_devices
from itwin_profile.common.log import log_error
from itwin_profile.common.redaction import describe
from itwin_profile.recording.reader import read_streams
from itwin_profile.sampler.dcgm.history import DCGMHistories
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import SamplerConfig, Update

_MIN_POLL_S = 0.25
_MAX_POLL_S = 5.0
_POLLS_PER_UPDATE = 6
_FIRST_ANSWER_WAIT_S = 1.0  # Prometheus keeps the history, so a slow first answer loses nothing.
_LAST_ANSWER_WAIT_S = 1.0


class DCGMDeviceSet:
    """A `DeviceSet` on Prometheus. A single rank measures all the selected GPUs, and one of several its own."""

    is_simulated = has_own_work = has_running_children = False
    driver_silent_s = 0.0  # A new sampler would not cure a silent server.

    def __init__(self, config: SamplerConfig, event_log: EventLog, resume: dict[int, EnergyTotals]) -> None:
        self.is_ready = threading.Event()
        self._config, self._event_log = config, event_log
        self._clock_offset_s = time.time() - time.monotonic()
        # From before the call, to learn the exporter's period and which value is a repeat.
        self._since = min([time.monotonic(), *(each.at for each in resume.values())]) - STALE_AFTER_S
        self._lock = threading.Lock()
        delay_s = 2 * max(config.settings.probing_interval, _MIN_POLL_S) + 1
        self._histories = DCGMHistories(event_log, delay_s, _recorded_gpus(config, resume) if config.resumes else None)
        self._latest: dict[str, ExporterUpdate] = {}
        self._torch_devices: list[TorchDevice] = []
        self._problem: str | None = None
        self._said: set[str] = set()
        self._stopping = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="itwin-profile-devices", daemon=True)
        if config.read_gpus:
            self._thread.start()
        impatience = threading.Timer(_FIRST_ANSWER_WAIT_S if config.read_gpus else 0, self.is_ready.set)
        impatience.daemon = True
        impatience.start()

    @property
    def histories(self) -> list[DeviceHistory]:
        with self._lock:
            return self._histories.histories

    def follow_trainer(self, update: Update) -> None:
        self._torch_devices = update.torch_devices

    def begin(self, at: float) -> None:
        """Prometheus keeps the history, so the start of the call needs no reading of its own."""

    def end(self, at: float) -> None:
        """Asks once more, for the updates since the last poll."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_ANSWER_WAIT_S)
        with self._lock:
            self._is_stopped = True

    def _run(self) -> None:
        reader, is_last = None, False
        while True:
            try:
                reader = reader or self._open()
                reader = self._poll(reader)
            except Exception as error:
                log_error("cannot read Prometheus", error)
                self._report(describe(error), is_down=True)
            self.is_ready.set()
            if is_last:
                return
            is_last = self._stopping.wait(self._poll_period_s())

    def _open(self) -> DCGMReader:
        self._backend = DCGMBackend(self._config.settings)
        self._event_log.backend(self._backend)
        return self._backend.reader(self._since + self._clock_offset_s)

    def _poll(self, reader: DCGMReader) -> DCGMReader:
        """Returns the reader to go on with."""
        for page in reader.pages(time.time()):
            known = set(self._latest)
            self._latest.update({sample.place.uuid: sample for sample in page})
            own = self._own_uuids()
            with self._lock:
                if self._is_stopped:
                    return reader
                for uuid in (self._histories.uuids & self._latest.keys()) - own:
                    self._histories.drop(uuid)
                if (own & known) - self._histories.uuids:  # A guess was wrong: read the right GPU from the start.
                    self._latest.clear()
                    return self._backend.reader(self._since + self._clock_offset_s)
                samples = [sample for sample in page if sample.place.uuid in own]
                self._histories.add(samples, self._clock_offset_s, time.monotonic())
        for doubt in set(reader.doubts()) - self._said:
            self._said.add(doubt)
            self._event_log.incident("selection", doubt, warn=True)
        is_stale = self._histories.silent(time.monotonic())
        stale = "the exporter's values have stopped changing, or Prometheus no longer scrapes it" if is_stale else None
        self._report(reader.no_match() or stale, is_down=False)
        return reader

    def _own_uuids(self) -> set[str]:
        rank, updates = self._config.rank, sorted(self._latest.values(), key=lambda update: update.place)
        if rank.world_size == 1 or not updates:
            return set(self._latest)
        devices = [update.device() for update in updates]
        in_this_pod = [update.device() for update in updates if update.place.pod == this_pod()]
        # A position in torch's list means nothing among the GPUs of several pods.
        named = [
            torch_device
            for torch_device in self._torch_devices
            if bare_uuid(torch_device.uuid or "") in map(bare_uuid, self._latest)
        ]
        rank = rank if in_this_pod else replace(rank, local_rank=rank.global_rank)
        return {device.uuid for device in select_devices(rank, in_this_pod or devices, devices, named).devices}

    def _poll_period_s(self) -> float:
        """As often as rows are written, unless the exporter is known to be far slower."""
        period_s = max(self._config.settings.probing_interval, self._histories.known_period_s / _POLLS_PER_UPDATE)
        return min(max(period_s, _MIN_POLL_S), _MAX_POLL_S)

    def _report(self, problem: str | None, is_down: bool) -> None:
        if problem == self._problem or self._is_stopped:
            return
        self._problem = problem
        self._event_log.event("source", problem=problem, is_down=is_down)  # The dashboard shows the last of these.
        if problem:
            self._event_log.incident("source", problem)
            self._event_log.warn(f"{problem}; sampling goes on")


def _recorded_gpus(
    config: SamplerConfig, resume: dict[int, EnergyTotals]
) -> dict[str, tuple[int, EnergyTotals | None]]:
    """The numbers that the dead sampler gave its GPUs, and where it left each one's energy."""
    streams = read_streams(Path(config.settings.savedir, config.job.job_id), config.rank.global_rank)
    return {
        event["uuid"]: (event["number"], resume.get(event["number"]))
        for stream in streams
        if stream.files.stream_id == config.call_id
        for event in stream.events("device")
    }
