"""The GPUs that this rank uses: a guess at first, corrected once the trainer shows which they are."""

import _socket
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Protocol

from itwin_profile.backends.base import Device, GPUBackend, Sensor, listed_processes, read_or_none
from itwin_profile.backends.registry import open_backend
from itwin_profile.backends.selection import (
    Selection,
    TorchDevice,
    foreign_pids,
    select_devices,
    select_for_tree,
    with_childrens_devices,
)
from itwin_profile.backends.visibility import VISIBILITY_VARIABLES, visibility
from itwin_profile.common.launch import measured_pids
from itwin_profile.common.log import log_error, suppress_and_log
from itwin_profile.common.machine import announce_on_machine, announced, digest, is_own_announcement
from itwin_profile.common.processes import is_running, update_environment
from itwin_profile.common.redaction import describe
from itwin_profile.errors import NoGPUError
from itwin_profile.recording.events import CALL
from itwin_profile.recording.profile import DeviceProfile
from itwin_profile.sampler.devices.energy import EnergyTotals
from itwin_profile.sampler.devices.history import DeviceHistory
from itwin_profile.sampler.devices.poller import DevicePoller
from itwin_profile.sampler.devices.spare_gpus import LOOK_PERIOD_S, SpareGPUs
from itwin_profile.sampler.event_log import EventLog
from itwin_profile.sampler.protocol import SamplerConfig, Update

_RETRY_S = 2.0
_MIN_SURVEY_PERIOD_S = 0.25  # The period grows with the call's age, since a job takes its GPUs early.
_MAX_SURVEY_PERIOD_S = 5.0
_MIN_BUSY_S = 1.0
_LAST_UPDATE_WAIT_S = 0.4


class DeviceSet(Protocol):
    """A rank's GPUs, each with a history that the set keeps up to date."""

    is_ready: threading.Event  # set once there is a first reading, or it is clear that there will be none

    @property
    def is_simulated(self) -> bool: ...
    @property
    def histories(self) -> list[DeviceHistory]: ...
    @property
    def driver_silent_s(self) -> float: ...
    @property
    def has_own_work(self) -> bool:
        """Whether a GPU has worked, and that was not for ranks below that measure themselves."""

    @property
    def has_running_children(self) -> bool:
        """Whether a process below the measured one, which has used a GPU and does not measure itself, still runs."""

    def follow_trainer(self, update: Update) -> None: ...
    def begin(self, at: float) -> None: ...
    def end(self, at: float) -> None: ...


class DriverDeviceSet:
    """A `DeviceSet` on a local driver. Its thread detects the backend, and watches who runs on which GPU.

    After a restart, `resume` and `profile` hold the previous sampler's totals.
    """

    def __init__(
        self,
        config: SamplerConfig,
        event_log: EventLog,
        trainer_pids: Callable[[], set[int]],
        resume: dict[int, EnergyTotals],
        profile: dict[str, Any],
    ) -> None:
        self._profile = profile
        self.is_ready = threading.Event()
        self.is_simulated = False
        self._config, self._event_log, self._trainer_pids = config, event_log, trainer_pids
        self._lock = threading.RLock()
        self._backend: GPUBackend | None = None
        self._visible: list[Device] = []
        self._devices: list[Device] = []  # A device's number is its position here.
        self._pollers: dict[int, DevicePoller] = {}
        self._baselines = dict(resume)
        self._histories = {number: self._new_history(number) for number in resume}
        self._confirmed: set[int] = set()
        self._torch_devices: list[TorchDevice] = []
        self._contexts_MiB: dict[Device, float | None] = {}  # the trainer's, as the driver has listed them
        self._childrens_contexts_MiB: dict[Device, float | None] = {}  # those of them that are not its own process's
        self._ranks_below: set[int] = set()  # that have measured themselves. As one exits, it still holds its GPU.
        self._listed_children: set[int] = set()
        self._has_spawned_ranks = False
        self._variables: Mapping[str, str] | None = None  # that choose the visible GPUs, as the trainer has them now
        self._spare = SpareGPUs(event_log)
        self._taken: set[Device] = set()  # by processes that are not of the measured tree
        self._trains = config.subject == CALL
        self._is_launcher = False  # whether processes below measure themselves, while this one uses no GPU
        self._announcements: dict[int, _socket.socket] = {}
        self._other_jobs: set[str] = set()  # as they have announced themselves
        self._started_at = time.monotonic()
        self._stopping = threading.Event()
        if config.read_gpus:
            threading.Thread(target=self._run, name="itwin-profile-devices", daemon=True).start()
        else:
            self.is_ready.set()

    @property
    def histories(self) -> list[DeviceHistory]:
        with self._lock:
            return [self._histories[number] for number in sorted(self._histories)]

    @property
    def driver_silent_s(self) -> float:
        if not self.is_ready.is_set():
            return time.monotonic() - self._started_at
        with self._lock:
            return max((poller.silent_s for poller in self._pollers.values()), default=0.0)

    @property
    def has_own_work(self) -> bool:
        if self._confirmed or self._is_launcher:
            return bool(self._confirmed)
        return any(history.cut(time.monotonic()).busy_s > _MIN_BUSY_S for history in self.histories)

    @property
    def has_running_children(self) -> bool:
        measured = measured_pids(self._config.launch_key) if self._config.launch_key else set()
        return any(map(is_running, self._listed_children - measured))

    def follow_trainer(self, update: Update) -> None:
        with self._lock:
            self._has_spawned_ranks = update.has_spawned_ranks
            self._torch_devices, self._variables = update.torch_devices, update.visibility
            self._trains = self._config.subject == CALL or update.training_since is not None
            self._select()

    def begin(self, at: float) -> None:
        self._mark(at)

    def end(self, at: float) -> None:
        """Stop reading, once the sensors have updated after the call's end at `at`."""
        deadline = time.monotonic() + _LAST_UPDATE_WAIT_S
        self.is_ready.wait(_LAST_UPDATE_WAIT_S)
        self._stopping.set()
        for announcement in list(self._announcements.values()):
            announcement.close()
        for poller in self._mark(at):
            poller.end(at, deadline)

    def _mark(self, at: float) -> list[DevicePoller]:
        with self._lock:
            pollers = list(self._pollers.values())
        for poller in pollers:
            poller.mark(at)
        return pollers

    def _run(self) -> None:
        try:
            while not self._open() and not self._stopping.wait(_RETRY_S):
                self.is_ready.set()
        except Exception as error:
            log_error("cannot open the driver", error)
            self._event_log.no_gpu(describe(error))
        self.is_ready.set()
        survey_due = 0.0
        while self._backend is not None and not self._stopping.is_set():
            now = time.monotonic()
            if is_survey_due := now >= survey_due:
                survey_due = now + min(max((now - self._started_at) / 4, _MIN_SURVEY_PERIOD_S), _MAX_SURVEY_PERIOD_S)
            may_change = not self._confirmed
            with suppress_and_log("cannot see who runs on the GPUs"):
                self._follow_visibility(self._backend)
                busy_before = len(self._spare.seen_busy)
                may_change |= self._spare.look(self._backend, self._unmeasured())
                if is_survey_due or len(self._spare.seen_busy) > busy_before:
                    self._survey(self._backend)
            self._stopping.wait(min(survey_due - now, LOOK_PERIOD_S) if may_change else survey_due - now)

    def _unmeasured(self) -> list[Device]:
        """The visible GPUs that the rank may yet turn to."""
        with self._lock:
            measured = [poller.device for poller in self._pollers.values()]
            return [] if self._config.tree else [gpu for gpu in self._visible if gpu.uuid and gpu not in measured]

    def _follow_visibility(self, backend: GPUBackend) -> None:
        """A script may set CUDA_VISIBLE_DEVICES itself, after this process has started."""
        if self._config.tree or (variables := self._variables) is None or variables == visibility():
            return
        _set_visibility(variables)
        visible = [device for device in backend.visible_devices() if device.uuid]
        for device in visible:
            if device not in self._devices:
                self._devices.append(device)
            if (number := self._devices.index(device)) not in self._pollers:
                self._note_baseline(backend, number, device)
        with self._lock:
            self._spare.rule_out(set(self._visible) - set(visible))
            self._visible = visible or self._visible
            self._select(guesses_anew=True)

    def _note_baseline(self, backend: GPUBackend, number: int, device: Device) -> None:
        """So that a GPU which turns out to be the trainer's counts from now on."""
        if number not in self._baselines:
            counter_J = read_or_none(backend, device, Sensor.COUNTER)
            self._baselines[number] = EnergyTotals(time.monotonic(), counter_J=counter_J)

    def _open(self) -> bool:
        """False while the rank's GPU does not answer."""
        if self._config.visibility is not None:
            _set_visibility(self._config.visibility)
        backend = open_backend(self._config.settings)
        if not (visible := backend.visible_devices()):
            chosen = "".join(f", {name}={value!r}" for name, value in visibility().items())
            raise NoGPUError(f"{backend.man_type} shows none to this process{chosen}")
        (guess,) = select_devices(self._config.rank, visible).devices
        if not guess.uuid:
            self._event_log.incident("sensor", f"{guess.name} does not answer; trying again", warn=True)
            backend.close()
            return False
        devices = visible + [device for device in backend.all_devices() if device not in visible]
        self._event_log.backend(backend)
        doubt = backend.order_doubt()
        for number, device in enumerate(devices if doubt or self._config.tree else visible):
            if (device != guess or self._config.tree) and device.uuid:
                self._note_baseline(backend, number, device)
        with self._lock:
            self._backend, self._visible, self._devices = backend, visible, devices
            self.is_simulated = backend.simulated
            guessed = [] if self._histories or self._config.tree else [visible.index(guess)]
            for number in [*self._histories, *guessed]:
                self._poll(number)
        if self._config.tree:
            self._find_tree(backend, self._devices)
        with self._lock:
            self._select()
            pollers = list(self._pollers.values())
        if doubt and not self._confirmed and not self._config.tree:
            self._event_log.incident(
                "guess", f"measuring {guess.name} {guess.uuid} is a guess until CUDA is up: {doubt}", warn=True
            )
        for poller in pollers:
            poller.has_read.wait()
        return True

    def _survey(self, backend: GPUBackend) -> None:
        own_pids = self._trainer_pids() | {os.getpid()}
        # torch knows a rank's GPU better, and a list of processes takes a lock that all the machine's ranks share.
        if not self._torch_devices or self._config.rank.world_size == 1:
            own_pids |= self._find_tree(
                backend, self._devices if self._config.tree or backend.order_doubt() else self._visible
            )
        with self._lock:
            self._select()
        self._note_launcher()
        for number, device in enumerate(self._devices):
            if number in self._pollers:
                pids = listed_processes(backend, device)
                visible_pids = list(filter(_is_visible, pids))
                # Each rank on this machine may have left a context on the GPU.
                if others := foreign_pids(
                    pids, own_pids, visible_pids, min(self._config.rank.world_size, len(self._visible))
                ):
                    self._event_log.neighbours(number, others)
                self._look_for_other_jobs(number, device)
        self._spare.survey(backend, self._unmeasured())

    def _note_launcher(self) -> None:
        """A launcher's readings count only while its ranks have none, and some cards suffer from being read twice."""
        self._is_launcher = False
        if not (self._trains or self._confirmed):
            from itwin_profile.sampler.devices.tree import has_measured_descendants

            self._is_launcher = has_measured_descendants(self._config.measured_pid, self._config.launch_key)
        with self._lock:
            for poller in self._pollers.values():
                poller.is_sparse = self._is_launcher

    def _find_tree(self, backend: GPUBackend, devices: list[Device]) -> set[int]:
        """Note the GPUs on which the driver lists the measured process or its children, and return those processes."""
        found: set[int] = set()
        for device in (device for device in devices if device.uuid):
            listed = listed_processes(backend, device)
            own = {pid: MiB for pid, MiB in listed.items() if pid not in self._ranks_below and self._is_own(pid)}
            children = {pid: MiB for pid, MiB in own.items() if pid != self._config.measured_pid}
            of_tree = set(filter(self._is_in_command, listed))
            self._ranks_below |= of_tree - own.keys()
            found |= own.keys()
            with self._lock:
                self._listed_children = self._listed_children | children.keys()
                _note_contexts(self._contexts_MiB, device, own)
                _note_contexts(self._childrens_contexts_MiB, device, children)
                if not (own or of_tree) and any(map(_is_visible, listed)):
                    self._taken.add(device)
        return found

    def _is_in_command(self, pid: int) -> bool:
        """Also for a process that measures itself: the command answers for its GPU before and after it."""
        if not self._config.tree:
            return False
        from itwin_profile.sampler.devices.tree import is_in_tree

        return is_in_tree(pid, self._config.measured_pid)

    def _is_own(self, pid: int) -> bool:
        if pid == self._config.measured_pid:
            return True
        from itwin_profile.backends.host import is_other_rank
        from itwin_profile.sampler.devices.tree import is_in_tree

        config = self._config
        # Below `run`, a rank that does not measure itself is still a part of the job.
        is_left_to_itself = not config.tree and (config.subject == CALL or config.rank.world_size > 1)
        return is_in_tree(pid, config.measured_pid, config.launch_key) and not (
            is_left_to_itself and is_other_rank(pid)
        )

    def _look_for_other_jobs(self, number: int, device: Device) -> None:
        """Trials of one savedir that count the same GPU. The driver may list no process, or one for several trials."""
        if self._config.tree or self.is_simulated or self._stopping.is_set():
            return
        topic, job = f"{self._config.settings.savedir} {device.uuid}", digest(self._config.job.job_id)
        if number not in self._announcements:
            self._announcements[number] = announce_on_machine(topic, f"{job}-{self._config.trainer_pid}")
        if self.has_own_work:
            others = [word for word in announced(topic) if not word.startswith(job)]
            self._other_jobs |= {word for word in set(others) - self._other_jobs if is_own_announcement(topic, word)}
            pids = [int(word.partition("-")[2]) for word in others if word in self._other_jobs]
            self._event_log.neighbours(number, pids, is_other_job=True)

    def _choose(self) -> Selection:
        rank = self._config.rank
        if self._config.tree:
            return select_for_tree(rank, self._visible, self._contexts_MiB, self._taken)
        hidden = [device for device in self._devices if device not in self._visible]
        own = select_devices(rank, self._visible, hidden, self._torch_devices, self._contexts_MiB)
        if self._has_spawned_ranks and not self._childrens_contexts_MiB:  # In a container the driver lists none.
            return with_childrens_devices(own, dict.fromkeys(self._spare.seen_busy - self._taken))
        return with_childrens_devices(own, self._childrens_contexts_MiB)

    def _select(self, guesses_anew: bool = False) -> None:
        if not self._visible:
            return
        chosen, tree = self._choose(), self._config.tree
        numbers = {self._devices.index(device) for device in chosen.devices}
        is_new_guess = (guesses_anew or bool(tree) or self._has_spawned_ranks) and numbers != set(self._pollers)
        if not (numbers != self._confirmed if chosen.is_confirmed else is_new_guess):
            return
        self._confirmed = numbers if chosen.is_confirmed else set()
        if tree and not chosen.is_confirmed:
            self._event_log.incident("guess", "the driver lists none of the job's processes, so this GPU is a guess")
        if not tree and select_devices(self._config.rank, self._visible).devices[0] not in chosen.devices:
            self._spare.rule_out(set(self._visible) - set(chosen.devices))  # The script has picked its own.
        for number in set(self._pollers) - numbers:
            self._pollers.pop(number).stop()
            if announcement := self._announcements.pop(number, None):
                announcement.close()
            with (history := self._histories.pop(number)).lock:
                first = history.energy.totals_at(0.0)
            self._baselines[number] = first or EnergyTotals(time.monotonic())
            self._event_log.dropped(number)
        for number in sorted(numbers):
            self._poll(number)

    def _poll(self, number: int) -> None:
        assert self._backend is not None
        device = self._devices[number]
        if number not in self._pollers:
            sensors = {_sensor(poller.device) for poller in self._pollers.values() if poller.reads_power}
            reads_power = _sensor(device) not in sensors
            if not reads_power:
                self._baselines.pop(number, None)
            history = self._histories.setdefault(number, self._new_history(number, device.power_limit_W))
            if (idle_until := self._spare.idle_until(device)) is not None:
                history.add_idle_start(self._started_at, idle_until)
            self._pollers[number] = DevicePoller(
                self._backend,
                device,
                history,
                lambda problems: self._event_log.problems(number, device, problems),
                reads_power,
            )
        self._event_log.device(number, _facts(device), number in self._confirmed, self._histories[number].idle_until)

    def _new_history(self, number: int, power_limit_W: float | None = None) -> DeviceHistory:
        def on_incident(kind: str, message: str) -> None:
            self._event_log.incident(kind, message, number, warn=kind == "counter_stuck")

        return DeviceHistory(
            number,
            on_incident,
            power_limit_W,
            self._baselines.get(number),
            DeviceProfile.from_profile(self._profile, number),
        )


def _note_contexts(most_MiB: dict[Device, float | None], device: Device, by_pid: Mapping[int, float | None]) -> None:
    if by_pid:
        most_MiB[device] = max(sum(filter(None, by_pid.values())), most_MiB.get(device) or 0.0)


def _set_visibility(variables: Mapping[str, str]) -> None:
    update_environment({name: variables.get(name) for name in VISIBILITY_VARIABLES})


def _is_visible(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def _sensor(device: Device) -> str:
    return device.sensor_uuid or device.uuid


def _facts(device: Device) -> dict[str, Any]:
    return {field.name: getattr(device, field.name) for field in fields(device) if field.name != "handle"}
