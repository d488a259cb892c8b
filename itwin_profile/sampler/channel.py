"""The sampler's end of its connection to the trainer, and a stand-in for a sampler that has none."""

import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from itwin_profile.common.log import warn
from itwin_profile.common.processes import is_readable
from itwin_profile.common.ranks import discover_rank
from itwin_profile.recording.layout import new_id
from itwin_profile.sampler.protocol import Attach, Begin, Done, Notice, Ready, SamplerConfig, Track
from itwin_profile.settings import Settings

PARENT_CHECK_S = 1.0
_MAX_UNSENT = 100_000
_UNHEARD_AFTER_S = 5.0
_FLAG_CHECK_S = 0.05


class Channel(Protocol):
    """What the main loop knows of the trainer."""

    config: SamplerConfig
    stop_flag_address: str

    @property
    def is_trainer_gone(self) -> bool: ...

    @property
    def is_trainer_replaced(self) -> bool:
        """Whether its process lives on with another program, after an `exec`."""

    def receive(self, timeout_s: float) -> Any:
        """The next message, or None."""

    def send(self, message: object) -> None: ...
    def warn(self, text: str) -> None: ...


class TrainerChannel:
    """A socket to the supervisor. Sending never blocks, for a trainer that holds its interpreter lock reads nothing."""

    def __init__(self, descriptor: int, config: SamplerConfig, stop_flag_address: str) -> None:
        os.set_inheritable(descriptor, False)
        self.config, self.stop_flag_address = config, stop_flag_address
        self._connection = Connection(descriptor)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._is_closed = self._waits_for_next_call = False
        self._program = _running_program(config.trainer_pid)
        self._heard_at = time.monotonic()
        self._sender = threading.Thread(target=self._send_all, name="itwin-profile-channel", daemon=True)
        self._sender.start()

    @property
    def is_trainer_gone(self) -> bool:
        # The connection alone cannot tell: forked workers keep the trainer's end open, and a program may close it.
        if os.getppid() != self.config.trainer_pid:
            return True
        return self._is_closed and (not self._program or _running_program(self.config.trainer_pid) != self._program)

    @property
    def is_trainer_replaced(self) -> bool:
        is_parent = os.getppid() == self.config.trainer_pid
        return is_parent and _running_program(self.config.trainer_pid) not in (b"", self._program)

    def wait_for_next_call(self) -> bool:
        """If we have said that we would. True once `config` is that of a new call."""
        while self._waits_for_next_call and not (self._is_closed or self.is_trainer_gone):
            if isinstance(message := self.receive(PARENT_CHECK_S), SamplerConfig):
                self.config, self._waits_for_next_call = message, False
                return True
        return False

    def receive(self, timeout_s: float) -> Any:
        if self._is_closed:
            time.sleep(min(timeout_s, _FLAG_CHECK_S))
            return None
        try:
            if is_readable(self._connection, timeout_s):
                self._heard_at = time.monotonic()
                return self._connection.recv()
        except (EOFError, OSError):
            self._is_closed = True
        return None

    def send(self, message: object) -> None:
        self._waits_for_next_call |= isinstance(message, Done) and message.waits_for_next_call
        if self._outbox.qsize() < _MAX_UNSENT:
            self._outbox.put(message)

    def warn(self, text: str) -> None:
        """Through the trainer where possible, whose stderr may be a notebook's."""
        if self.is_trainer_gone or time.monotonic() - self._heard_at > _UNHEARD_AFTER_S:
            warn(text)
        else:
            self.send(Notice(text))

    def close(self) -> None:
        self._outbox.put(None)
        self._sender.join(1.0)

    def _send_all(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)


def _running_program(pid: int) -> bytes:
    """Bytes that the kernel writes anew at each `exec`. Empty for a process that is ending."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/auxv").read_bytes()
    return b""


class LocalChannel:
    """For a sampler in a caller's own process, which hears nothing but the stop flag. It says what a trainer would."""

    stop_flag_address = ""
    is_trainer_replaced = False

    def __init__(
        self,
        local_rank: int,
        global_rank: int,
        logger: Any,
        run_ids: tuple[str | None, str | None],
        given: dict[str, Any],
    ) -> None:
        from itwin_profile.backends.registry import check_backend
        from itwin_profile.loggers.mlflow.target import other_loggers, resolve_target
        from itwin_profile.recording.job_id import identify_job

        check_backend(settings := Settings.resolve(given))
        world_size = max(discover_rank().world_size, global_rank + 1)
        rank = replace(discover_rank(), local_rank=local_rank, global_rank=global_rank, world_size=world_size)
        target = resolve_target(logger, rank, *run_ids)
        job = identify_job(settings, rank, target.job_run_id(rank) if target else None)
        self.config = SamplerConfig(settings, rank, job, new_id(), os.getppid(), rank.strategy)
        self._inbox: list[Attach | Track] = [
            Attach(type(member).__name__, member) for member in other_loggers(logger, rank)
        ]
        self._inbox += [Track(target)] if target else []
        self._begins_at: float | None = time.monotonic() + settings.start_timeout

    @property
    def is_trainer_gone(self) -> bool:
        return os.getppid() != self.config.trainer_pid

    def receive(self, timeout_s: float) -> Any:
        if self._begins_at is not None and time.monotonic() >= self._begins_at:
            self._begins_at = None
            return Begin(time.monotonic(), time.time())
        if self._begins_at is None and self._inbox:
            return self._inbox.pop()
        time.sleep(min(timeout_s, _FLAG_CHECK_S))
        return None

    def send(self, message: object) -> None:
        if isinstance(message, Ready) and self._begins_at is not None:
            self._begins_at = 0.0

    def warn(self, text: str) -> None:
        warn(text)
