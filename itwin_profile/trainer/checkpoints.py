"""Checkpoint files. A kill cannot leave one half written, and a new job replaces none of an earlier one."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from itwin_profile.common.files import publishing
from itwin_profile.common.log import warn
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError

LAST = "last.pt"
BEST = "best.pt"


class CheckpointFolder:
    """Where one job writes its checkpoints."""

    def __init__(self, path: Path, is_resumed: bool) -> None:
        self._path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise ConfigError(f"checkpoints_location: cannot write to {path} ({error.strerror})") from None
        self._own = {name: self._version_of(name) for name in (os.listdir(path) if is_resumed else ())}

    def write(self, state: dict[str, Any], name: str) -> None:
        with publishing(self._path / name) as draft, draft.open("wb") as file:
            torch.save(_with_python_numbers(state), file)
            file.flush()
            os.fsync(file.fileno())  # A node that fails would else keep the new name, and lose the bytes.
            self._keep_others({name, LAST, BEST})  # Together, so that a resume never finds one of each job.
        self._own[name] = self._version_of(name)

    def _keep_others(self, names: set[str]) -> None:
        others = [name for name in names if self._version_of(name) not in (None, self._own.get(name))]
        if not others:
            return
        archive = self._path / f"before-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        archive.mkdir()
        for name in sorted(others, reverse=True):
            (self._path / name).rename(archive / name)
        warn(f"another job's checkpoints are kept in {archive}; `resume: true` would have gone on with that job")

    def _version_of(self, name: str) -> tuple[int, int] | None:
        """Not its time of change, which a network disk revises."""
        with suppress(FileNotFoundError):
            status = (self._path / name).stat()
            return status.st_ino, status.st_size
        return None


def _with_python_numbers(state: Any) -> Any:
    """A safe load refuses NumPy's, which a schedule that calls `np.cos` leaves in the optimiser."""
    if isinstance(state, np.generic):
        return state.item()
    if type(state) in (list, tuple):
        return type(state)(map(_with_python_numbers, state))
    if type(state) is dict:
        return {key: _with_python_numbers(value) for key, value in state.items()}
    return state


def read(key: str, location: Path) -> dict[str, Any]:
    """From a checkpoint, from the last one in a folder, or from a model's bare `state_dict`."""
    path = location / LAST if location.is_dir() else location
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ConfigError(f"{key} cannot read {path} ({describe(error, 120)})") from error
    if isinstance(state, dict) and "epochs_done" in state:
        return state
    is_weights = isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))
    if is_weights and key != "resume":
        return {"model": state}
    raise ConfigError(f"{key} needs a file that TorchTrainer wrote, and {path} is none")
