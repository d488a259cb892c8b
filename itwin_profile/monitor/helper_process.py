"""`HelperProcess`: a process of ours that runs beside the user's program."""

from collections.abc import Callable
from typing import Any

from itwin_profile.common.processes import ConnectedProcess
from itwin_profile.hooks.waits import forget_child, hide_child


class HelperProcess(ConnectedProcess):
    """The program's wait for any child passes it over."""

    def __init__(self, name: str, target: Callable[..., None], *args: Any) -> None:
        super().__init__(name, target, *args)
        hide_child(self.pid)

    def end(self, grace_s: float = 0.0) -> None:
        super().end(grace_s)
        forget_child(self.pid)
