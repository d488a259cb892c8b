"""A temporary folder in which the ranks of one node leave word for whoever launched them."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from itwin_profile.common.files import publishing
from itwin_profile.common.log import suppress_and_log
from itwin_profile.common.processes import is_running


@dataclass(frozen=True)
class NodeResult:
    """The outcome of a node's last Lightning fit."""

    node_rank: int
    monitor: str | None
    best_model_score: float | None
    best_model_path: str | None

    def __str__(self) -> str:
        if self.best_model_score is not None:
            score = f"best {self.monitor} {self.best_model_score:.6g}"
            return f"node {self.node_rank}: {score}, checkpoint {self.best_model_path}"
        if self.best_model_path is not None:
            return f"node {self.node_rank}: nothing scored, last checkpoint {self.best_model_path}"
        return f"node {self.node_rank}: no checkpoint"


@dataclass(frozen=True)
class Failure:
    """How a rank or a node failed."""

    node_rank: int
    exit_code: int
    error: str
    unix_time: float

    def __str__(self) -> str:
        return f"node {self.node_rank} failed: {self.error}"


def make_mailbox_folder() -> str | None:
    """None where no temporary folder can be made. That costs only the closing lines."""
    with suppress_and_log("cannot make a temporary folder"):
        return tempfile.mkdtemp(prefix="itwin-profile-")
    return None


class Mailbox:
    """One node's folder of notes."""

    def __init__(self, folder: str | Path | None) -> None:
        self.folder = Path(folder or os.devnull)

    def post_process(self, job_folder: Path, global_rank: int, is_root: bool) -> None:
        """A process has begun to record there."""
        self._post(f"process-{os.getpid()}-{global_rank}", [str(job_folder), global_rank, is_root])

    @property
    def job_folder(self) -> Path | None:
        """Known once a rank has started."""
        return next((Path(folder) for folder, _, _ in self._read("process-*")), None)

    @property
    def ranks_below(self) -> dict[Path, set[int]]:
        """The ranks that the processes below the command gave, by their job's folder."""
        ranks: dict[Path, set[int]] = {}
        for folder, global_rank, is_root in self._read("process-*"):
            if not is_root:
                ranks.setdefault(Path(folder), set()).add(global_rank)
        return ranks

    def post_command_end(self) -> None:
        self._post("command-end", True)

    @property
    def has_command(self) -> bool:
        """Whether a command on this node will still finalize the job."""
        return self.folder.is_dir() and not self._read("command-end")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def post_result(self, result: NodeResult) -> None:
        self._post("result", asdict(result))

    @property
    def result(self) -> NodeResult | None:
        return next((NodeResult(**note) for note in self._read("result")), None)

    def post_failure(self, failure: Failure) -> None:
        self._post(f"failure-{os.getpid()}", asdict(failure))

    @property
    def first_failure(self) -> Failure | None:
        """The later ones are mostly ranks that lost their peer."""
        return min(
            (Failure(**note) for note in self._read("failure-*")), key=lambda failure: failure.unix_time, default=None
        )

    def post_success(self) -> None:
        self._post(f"success-{os.getpid()}", True)

    @property
    def successes(self) -> int:
        return len(self._read("success-*"))

    def post_busy(self, is_busy: bool) -> None:
        self._post(f"busy-{os.getpid()}", os.getpid() if is_busy else None)

    def wait_for_busy_ranks(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while any(pid and pid != os.getpid() and is_running(pid) for pid in self._read("busy-*")):
            if time.monotonic() > deadline:
                return
            time.sleep(0.1)

    def _post(self, name: str, content: Any) -> None:
        # A full disk costs the result, never the training. A folder that has gone was its launcher's to remove.
        if self.folder.is_dir():
            with suppress(OSError), publishing(self.folder / f"{name}.json") as draft:
                draft.write_text(json.dumps(content))

    def _read(self, pattern: str) -> list[Any]:
        with suppress(FileNotFoundError):  # The command has ended, and removes the folder.
            return [json.loads(path.read_text()) for path in self.folder.glob(f"{pattern}.json")]
        return []
