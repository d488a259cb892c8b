"""A LightningCLI script whose module cannot be served."""

import os

from lightning.pytorch.cli import LightningCLI
from scripted import tell
from tiny_model import Model

tell(extra=os.environ["EXTRA"], runner=os.environ["FROM_RUNNER"])
LightningCLI(Model)
