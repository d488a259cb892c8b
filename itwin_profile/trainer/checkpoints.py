"""Checkpoint files that a kill cannot leave half written."""

from pathlib import Path
from typing import Any

import torch

from itwin_profile.common.files import publishing
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError

LAST = "last.pt"
BEST = "best.pt"


def write(state: dict[str, Any], path: Path) -> None:
    with publishing(path) as draft:
        torch.save(state, draft)


def read(location: str | Path) -> dict[str, Any]:
    """From a checkpoint, or from the last one in a folder."""
    path = Path(location) / LAST if Path(location).is_dir() else Path(location)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ConfigError(f"from_checkpoint cannot read {path} ({describe(error, 120)})") from error
    if not isinstance(state, dict) or not {"model", "optimizer", "epochs_done"} <= state.keys():
        raise ConfigError(f"from_checkpoint needs a file that TorchTrainer wrote, and {path} is none")
    return state
