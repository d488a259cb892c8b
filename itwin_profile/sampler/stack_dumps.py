"""Asks a trainer for its stacks while native code holds its lock. `hooks/stack_dumps.py` is the other end."""

import ctypes
import re
import time
from pathlib import Path

from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.source_lines import describe_frame
from itwin_profile.hooks.stack_dumps import DUMP_SIGNAL, DumpAddress
from itwin_profile.sampler.protocol import Snapshot

_WRITING_S = 0.2  # It takes a millisecond, once the thread has a core.
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+) ", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def dump_stacks(pid: int, address: DumpAddress, training_thread: int | None) -> Snapshot | None:
    with suppress_and_log("cannot have the trainer's stacks dumped"):
        path = Path(f"/proc/{pid}/fd/{address.descriptor}")
        if "itwin-profile-stacks" not in str(path.readlink()):  # The program has closed it.
            return None
        earlier_bytes = path.stat().st_size
        ctypes.CDLL(None).tgkill(pid, address.native_thread_id, int(DUMP_SIGNAL))
        time.sleep(_WRITING_S)
        stacks = parse_dump(path.read_bytes()[earlier_bytes:].decode(errors="replace"))
        return Snapshot(stacks.pop(training_thread or 0, []), list(stacks.values()))
    return None


def parse_dump(text: str) -> dict[int, list[str]]:
    """Each thread's stack, with its outermost frame first."""
    _, *parts = _THREAD.split(text)
    return {
        int(thread, 16): [
            describe_frame(file, int(line), name) for file, line, name in reversed(_FRAME.findall(frames))
        ]
        for thread, frames in zip(parts[::2], parts[1::2], strict=True)
    }
