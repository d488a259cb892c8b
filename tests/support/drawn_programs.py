"""Draws programs from a seed, and runs one bare and under each entry point. `programs/shapes.py` is the program."""

import json
import os
import random
import re
import shlex
import sys
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass

import psutil

from tests.support.lab import PROGRAMS, Lab
from tests.support.rules import JobTruth
from tests.support.trackers import Tracker
from tests.support.waiting import wait_until

ENTRIES = ("run", "command", "decorator", "monitor")
_SCRIPT = PROGRAMS / "shapes.py"
_IDLE_W = 0.2  # So low that the truth hardly depends on when a launch begins and ends.
_PLACES = (
    *("train", "train", "on_a_thread", "in_a_process", "in_a_pool", "in_a_process_executor", "in_a_thread_executor"),
    *("in_a_fork", "in_a_subprocess"),
)
_HABITS = (
    *("raises_in_a_handler", "blocks_a_signal", "handles_sigterm", "closes_descriptors", "counts_descriptors"),
    *("waits_for_any_child", "waits_for_its_group", "joins_all_threads", "logs_everything", "changes_folder"),
    *("saves_at_exit", "cannot_write_errors", "replaces_its_output", "has_a_strict_umask"),
)
_ORDERLY_ENDINGS = ("returns", "returns", "returns", "raises", "interrupted", "sys.exit", "SystemExit")
_ABRUPT_ENDINGS = ("os._exit", "SIGTERM", "SIGKILL")
# The text of `launch.sh` or `launch.py`. `{python}` and `{script}` are filled in.
_LAUNCHERS = {
    "shell": "{python} {script}",
    "shell with exec": "exec {python} {script}",
    "shell in the background": "nohup {python} {script} &",
    "python": "import subprocess, sys\nsys.exit(subprocess.run([sys.executable, {script!r}]).returncode % 256)",
    "python in the background": "import subprocess, sys\nsubprocess.Popen([sys.executable, {script!r}])",
}


@dataclass(frozen=True)
class Shape:
    """How a program is launched, where it trains, what else it does, and how it ends."""

    launch: str
    replaces_itself: bool
    place: str
    start_method: str
    is_joined: bool
    habits: list[str]
    mlflow: str
    ending: str
    status: int
    gpu: int
    has_optimizer: bool
    work_s: float = 2.5
    watts: float = 600.0

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        place = draw.choice(_PLACES)
        is_joined = place not in ("on_a_thread", "in_a_process") or draw.random() < 0.5
        return cls(
            launch=draw.choice(["script", "script", "script", "module", *_LAUNCHERS]),
            replaces_itself=draw.random() < 0.12,
            place=place,
            start_method=draw.choice(["fork", "spawn", "forkserver"]),
            is_joined=is_joined,
            habits=draw.sample(_HABITS, draw.randrange(4)),
            mlflow=draw.choice(["one run", "nested", "after another", "client"]) if draw.random() < 0.2 else "none",
            ending=draw.choice(_ORDERLY_ENDINGS + _ABRUPT_ENDINGS * is_joined),
            status=draw.choice([0, 3]),
            gpu=draw.choice([0, 0, 1]),
            has_optimizer=draw.random() < 0.06,
        )

    def hides_its_status(self, entry):
        has_no_parent = entry == "run" and self.replaces_itself and self.launch in ("script", "module")
        is_unwatched = has_no_parent or (entry in ("run", "command") and self.launch.endswith("background"))
        return is_unwatched and self.ending == "SystemExit" and self.status != 0

    def truth(self, entry):
        """The decorator and `GPUMonitor` answer for the code that they are around, and `run` for the launch."""
        has_status = self.ending in ("sys.exit", "SystemExit", "os._exit")
        has_succeeded = not self.status if has_status else self.ending == "returns"
        if entry in ("decorator", "monitor") and (self.ending == "os._exit" or not self.is_joined):
            has_succeeded = True
        return JobTruth(self.work_s * self.watts, has_succeeded)


class ProgramRun:
    """One launch of a shape, in a folder and on boards of its own. With the entry "bare", nothing measures it."""

    def __init__(self, shape, entry, folder, temp_root, tracking_uri):
        (folder / "files").mkdir(parents=True)
        self.lab, self._shape, self._entry = Lab(folder, temp_root), shape, entry
        for board in self.lab.gpus(2, watts=[_IDLE_W] * 2):
            board.card.idle_watts, board.step[0].util = _IDLE_W, 0
        env = {"SHAPE": json.dumps(asdict(shape)), "ENTRY": entry, "ITWIN_PROFILE_START_TIMEOUT": 60}
        env.update(ITWIN_PROFILE_FLUSH_TIMEOUT=60, ITWIN_PROFILE_FINISH_TIMEOUT=150)
        self.lab.env["PYTHONPATH"] += f":{PROGRAMS}" if shape.launch == "module" else ""
        self.lab.env.pop("PYTHONUNBUFFERED", None)
        self.tracker = tracking_uri and Tracker(tracking_uri, uuid.uuid4().hex)
        if self.tracker:
            self.tracker.client.create_experiment(self.tracker.experiment)
            env.update(MLFLOW_TRACKING_URI=tracking_uri, MLFLOW_EXPERIMENT_NAME=self.tracker.experiment)
            env.update(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true")
        else:
            env.update(ITWIN_PROFILE_OFFLINE="true")
        self._process = self.lab.spawn(*self._command(), **env)

    def behaviour(self):
        """All that its user can see of the program itself, once its last process has ended."""
        wait_until(self._has_ended, "the program's end")
        # The lines of a traceback's frames are indented, and a decorator adds one.
        errors = [line for line in self._process.stderr.splitlines() if not line.startswith(("itwin-profile: ", " "))]
        errors = [
            re.sub(r"^\S+/launch.sh: line 1: +\d+", "bash:", line) for line in errors
        ]  # It names a folder and a pid.
        return {
            "exit code": self._process.popen.returncode,
            "output": self._process.stdout,
            "errors": errors,
            "files": {path.name: path.read_text() for path in (self.lab.folder / "files").iterdir() if path.is_file()},
            "runs": self._own_runs(),
        }

    @property
    def job_folders(self):
        return list(self.lab.folder.glob("**/itwin-profile/*"))

    def _has_ended(self):
        """The lab knows its processes by their environment, which is empty for a moment during an `exec`."""
        if self._process.popen.poll() is None:
            return False
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self._process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    return False
        return not self.lab.processes()

    def _own_runs(self):
        runs = [run for run in self.tracker.runs() if run.info.run_name.startswith("mine")] if self.tracker else []
        return {run.info.run_name: (run.info.status, run.data.params, run.data.metrics.get("loss")) for run in runs}

    def _command(self):
        launch = self._shape.launch
        if launch in _LAUNCHERS:
            is_shell = launch.startswith("shell")
            text = _LAUNCHERS[launch].format(python=shlex.quote(sys.executable), script=str(_SCRIPT))
            words = [self.lab.write("launch.sh" if is_shell else "launch.py", text)]
        else:
            is_shell, words = False, [_SCRIPT] if launch == "script" else ["-m", _SCRIPT.stem]
        bare = ["bash" if is_shell else sys.executable, *words]
        run = [sys.executable, "-m", "itwin_profile", "run"]
        if self._entry == "command":
            return [*run, "--", *bare]
        if self._entry == "run":
            return [*run, *words] if not is_shell else [*run, "--", "env", *bare]
        return bare
