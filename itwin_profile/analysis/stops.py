"""How each of a job's processes stopped, and which of them was the cause."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from itwin_profile.recording import endings
from itwin_profile.recording.endings import Stillness
from itwin_profile.recording.events import Event
from itwin_profile.recording.profile import from_known_keys
from itwin_profile.timeline.calls import Call

_SIGNAL_NAMES = {each.name for each in signal.Signals}
_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP")
# What a process sees when the kernel kills one of its workers:
_LOST_WORKER_ERRORS = ("RuntimeError", "EOFError", "BrokenPipeError", "ConnectionResetError", "BrokenProcessPool")
_SAME_TIME_S = 10.0  # Clocks differ, and a process that is killed with its sampler is dated by its last row.
_CLEARLY_FIRST_S = 1.0
_CLEARLY_FIRST_IF_SILENT_S = 5.0
_FAULT_KILLS_WITHIN_S = 60.0
_UNWINDING_S = 10.0  # A hung process moves again as it is stopped.


class Evidence(IntEnum):
    """How much a stop says for its process being the cause."""

    PEERS_ERROR = 0
    GROUPS_SIGNAL = 1  # as a launcher sends to the ranks that are left
    KILL = 2  # SIGKILL, or no word at all
    OWN = 3


@dataclass(frozen=True, eq=False)
class Stop:
    """The end of a call that has not returned. The events are empty where it left none."""

    call: Call
    failure: Event
    death: Event

    @classmethod
    def of(cls, call: Call) -> "Stop":
        failure, death = call.stream.last("failure") or {}, call.stream.last("death") or {}
        if failure.get("error") in _SIGNAL_NAMES:  # That is how a command's parent tells it.
            return cls(call, {}, {**death, "signal": failure["error"], "was_sent_to_group": True})
        is_requested = death.get("signal") in _REQUESTS_TO_STOP
        if is_requested and death["unix_time"] <= failure.get("unix_time", 0) and death["signal"] != "SIGINT":
            failure = {}  # The signal's handler has raised it, or the death of its workers.
        return cls(call, failure, death)

    @property
    def at(self) -> float:
        """In Unix time."""
        return float(self.failure.get("unix_time") or self.death.get("unix_time") or self.call.end)

    @property
    def signal(self) -> str | None:
        if self.failure:
            return "SIGINT" if self.failure.get("kind") == endings.INTERRUPTED else None
        return self.death.get("signal")

    @property
    def kind(self) -> str:
        if self.fault:
            return endings.GPU_FAULT
        has_lost_process = self.signal == "SIGKILL" or self.failure.get("error") in _LOST_WORKER_ERRORS
        kind = self.failure.get("kind", endings.EXCEPTION)
        if self.death.get("was_out_of_memory") and has_lost_process and kind == endings.EXCEPTION:
            return endings.EXCEPTION if self.failure.get("is_from_peer") else endings.HOST_OUT_OF_MEMORY
        if self.failure:
            return kind if self.failure["location"] else endings.UNKNOWN
        if self.call.stream.outcome == "raised" and not self.signal:
            return endings.EXCEPTION
        return {"SIGINT": endings.INTERRUPTED, None: endings.UNKNOWN}.get(self.signal, endings.SIGNAL)

    @property
    def evidence(self) -> Evidence:
        if self.kind in (endings.GPU_FAULT, endings.HOST_OUT_OF_MEMORY):
            return Evidence.OWN
        if self.failure.get("is_from_peer"):
            return Evidence.PEERS_ERROR
        if self.signal and self.death.get("was_sent_to_group"):
            return Evidence.GROUPS_SIGNAL
        return Evidence.KILL if self.signal == "SIGKILL" or self.is_silent else Evidence.OWN

    @property
    def is_silent(self) -> bool:
        """Whether its sampler died with it."""
        return not (self.failure or self.death or self.call.stream.outcome)

    @property
    def fault(self) -> str | None:
        """What the driver said of its GPU, shortly before it stopped or came to a standstill."""
        still = self.stillness
        since_s = (still.start_s if still else self.call.duration_s) - _FAULT_KILLS_WITHIN_S
        faults = (event for event in self.call.stream.events("incident") if event["kind"] == endings.GPU_FAULT)
        if (fault := next((event for event in faults if event.get("elapsed_s", 0) >= since_s), None)) is None:
            return None
        gpus = (gpu.device for gpu in self.call.gpus if gpu.device["number"] == fault["device"])
        return str(fault["message"]) + "".join(f" for GPU {gpu.get('index', '?')} ({gpu['uuid']})" for gpu in gpus)

    @property
    def stillness(self) -> Stillness | None:
        return final_stillness(self.call)

    @property
    def line(self) -> tuple[str | None, str | None]:
        """Where it raised, or else where it was last seen: the location and its text."""
        if told := next((event for event in (self.failure, self.death) if event.get("location")), None):
            return told["location"], told.get("source") or None
        site = self.call.tallies.last_line()
        location = (site.inside or site.location) if site else None
        return location or None, self.call.sources.get(location or "") or None


def final_stillness(call: Call) -> Stillness | None:
    """The stillness in which a call has ended, or is now. Slow work counts only once it is past its limit."""
    if (event := call.stream.last("still")) is None:
        return None
    still = from_known_keys(Stillness, event)
    end_s = call.duration_s if still.end_s is None else still.end_s
    if call.duration_s - end_s > _UNWINDING_S or call.progress.steps > still.last_step:
        return None
    is_announced = (call.stream.last("stall") or {}).get("start_s") == still.start_s
    return still if is_announced or not still.is_patient or end_s - still.start_s >= still.limit_s else None


def first_stops(stops: Sequence[Stop], launchers: Sequence[Stop]) -> list[Stop]:
    """Those that may be the cause, the earliest first. With more than one, we cannot tell which it was."""
    own = [stop for stop in stops if stop.evidence > Evidence.PEERS_ERROR] or stops
    earliest = min(stop.at for stop in own)
    near = [stop for stop in own if stop.at <= earliest + _SAME_TIME_S]
    best = max(stop.evidence for stop in near)
    suspects = sorted((stop for stop in near if stop.evidence == best), key=lambda stop: stop.at)
    first = suspects[0]
    if best == Evidence.OWN and first.failure:
        return [first]
    if best >= Evidence.KILL:
        reported = [stop for stop in suspects if reported_signal(stop, launchers)]
        suspects = reported if len(reported) == 1 else suspects
    margin_s = _CLEARLY_FIRST_IF_SILENT_S if first.is_silent else _CLEARLY_FIRST_S
    return [stop for stop in suspects if stop.at <= suspects[0].at + margin_s]


def reported_signal(stop: Stop, launchers: Sequence[Stop]) -> str | None:
    """The signal of which its launcher saw it die."""
    start = stop.call.stream.start
    on_host = (launcher for launcher in launchers if launcher.call.stream.start.host == start.host)
    return next(filter(None, (each.failure.get("killed_children", {}).get(str(start.pid)) for each in on_host)), None)
