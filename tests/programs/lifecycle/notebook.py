"""Runs cell.py as a notebook's kernel would."""

import contextlib
import io
from pathlib import Path

from scripted import tell

output = io.StringIO()  # Like a kernel's stream, it has no descriptor.
with contextlib.redirect_stderr(output):
    exec(compile(Path(__file__).with_name("cell.py").read_text(), "<cell 1>", "exec"), globals())
tell(output=output.getvalue())
