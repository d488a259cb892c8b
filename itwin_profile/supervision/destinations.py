"""Gets each logger to where it is fed: into the sampler, or onto a thread of the trainer."""

import sys
import sysconfig
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from itwin_profile.delivery.courier import Courier
from itwin_profile.delivery.sinks import LoggerReceiver
from itwin_profile.loggers.base import Logger
from itwin_profile.loggers.entries import Entry
from itwin_profile.notices import Notify

_MOST_WAITING_ENTRIES = 100_000
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def pickle_for_sampler(logger: Any) -> bytes | None:
    """None for a logger that must stay here: one that cannot be pickled, or is not ours.

    itwinai's loggers do pickle, and their copy would then end the user's run.
    """
    if not isinstance(logger, Logger):
        return None
    import cloudpickle

    # A class from the user's own files travels by value, or the sampler would import their script.
    modules = {sys.modules.get(kind.__module__) for kind in type(logger).__mro__}
    own = [
        module
        for module in modules
        if module
        and not module.__name__.startswith("itwin_profile.")
        and not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        with suppress(Exception):
            return bytes(cloudpickle.dumps(logger))
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return None


class LocalFeeder:
    """Feeds relayed entries to a logger in the trainer, on a thread that the logger may block as it likes."""

    def __init__(
        self, name: str, logger: Any, rank: int, job_id: Callable[[], str], period_s: float, notify: Notify
    ) -> None:
        self._entries: deque[Entry] = deque()
        self._make_receiver: Callable[[], LoggerReceiver] = lambda: LoggerReceiver(lambda: logger, rank, job_id())
        self._receiver: LoggerReceiver | None = None
        self.courier = Courier(name, self, period_s, notify)

    def put(self, entry: Entry) -> None:
        if len(self._entries) < _MOST_WAITING_ENTRIES:
            self._entries.append(entry)

    def deliver(self, has_ended: bool) -> None:
        while self._entries:
            self._receiver = self._receiver or self._make_receiver()
            self._receiver.receive(self._entries[0])
            self._entries.popleft()

    def close(self, outcome: str) -> None:
        if self._receiver is not None:
            self._receiver.close(outcome)
