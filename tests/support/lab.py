"""Runs scripts and commands as a user would, in a folder of their own, on simulated GPUs."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from itwin_profile import cli
from itwin_profile.analysis.summary import summarize
from itwin_profile.errors import RecordingError
from itwin_profile.recording.reader import open_recording
from tests.simgpu import simgpu
from tests.support.programs import free_port, require_program
from tests.support.rules import check_rules
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/programs"
_READ_ONLY_COMMANDS = ("summary", "list", "compare", "export", "report", "model-card")
_MARK = "ITWIN_TEST_LAB"
_GIVE_UP_S = 540  # On two slow and busy cores, a job whose processes each import Lightning takes four minutes.


def nvidia_uuid(index):
    return f"GPU-a{index}000000-5157-4e56-8000-00000000000{index}"


def line_of(program, marker):
    """`name.py:7` for the one line of a file of `tests/programs` that ends with the comment `marker`."""
    path = PROGRAMS / program
    (number,) = [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(marker)]
    return f"{path.name}:{number}"


@cache
def _driver(vendor, temp_root):
    require_program("cc")
    if vendor == "amd" and not simgpu.importlib.util.find_spec("amdsmi"):
        pytest.skip("needs amdsmi")
    folder = Path(tempfile.mkdtemp(prefix="simgpu-", dir=temp_root))
    simgpu.build(vendor, folder)
    return folder


class Process:
    """Its output goes to files, which can be read while it runs."""

    def __init__(self, command, folder, env, name):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def told(self):
        """What the script has passed to `scripted.tell`."""
        lines = [line for line in self.stdout.split("\n")[:-1] if line.startswith("TOLD ")]
        return {key: value for line in lines for key, value in json.loads(line[5:]).items()}

    def wait_to_be_told(self, key):
        def is_told():
            has_ended = self.popen.poll() is not None
            assert key in self.told or not has_ended, f"it ended without telling {key}:\n{self.stderr}"
            return key in self.told

        wait_until(is_told, key)
        return self.told[key]

    def finish(self, exit_code=0, timeout_s=_GIVE_UP_S):
        assert self.popen.wait(timeout_s) == exit_code, (
            f"exit code {self.popen.returncode}\n{self.stdout}\n{self.stderr}"
        )
        return self

    def sampler(self):
        def find():
            with suppress(psutil.Error):
                children = psutil.Process(self.pid).children()
                return next((each for each in children if "itwin-profile-sampler" in each.cmdline()), None)

        return wait_until(find, "the sampler")


class Lab:
    """Scripts can import `simgpu` and `scripted`. Keyword arguments in capitals are environment variables."""

    def __init__(self, folder, temp_root):
        self.folder, self._temp_root = folder, temp_root
        self.savedir = folder / "itwin-profile"
        paths = [ROOT, ROOT / "tests/simgpu", ROOT / "tests/support/importable"]
        paths += filter(None, [os.getenv("PYTHONPATH")])
        self.env = {**os.environ, _MARK: str(folder), "PYTHONPATH": os.pathsep.join(map(str, paths))}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        self.env["CUDA_VISIBLE_DEVICES"] = ""  # Until `gpus` is called there are none, on any machine.
        self._cleanup = ExitStack()
        self._started = []

    def gpus(self, count=1, vendor="nvidia", watts=None, card="h100"):
        """Install simulated boards. With `watts`, each draws its entry from now on."""
        boards, env = self._cleanup.enter_context(simgpu.rig(count, vendor, _driver(vendor, self._temp_root), card))
        self.env.update({name: env[name] for name in ("SIMGPU_STATE", "SIMGPU_VENDOR", "LD_LIBRARY_PATH")})
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        if vendor == "nvidia":  # Some tools take an nvidia-smi on the path as proof of a GPU.
            self.env["PATH"] += os.pathsep + env["PATH"].split(os.pathsep)[0]
        for board, load_W in zip(boards, watts or (), strict=False):
            board.step[0].watts, board.step[0].util, board.step[0].tensor = load_W, 80, 20
        return boards

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def copy_program(self, name, to):
        """For a file of `tests/programs` whose name or place is part of the test."""
        path = self.folder / to
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(PROGRAMS / name, path)

    def spawn(self, *command, **env):
        env = {**self.env, **{name: str(value) for name, value in env.items()}}
        self._started.append(Process(list(map(str, command)), self.folder, env, f"process-{len(self._started)}"))
        return self._started[-1]

    def start(self, source, *arguments, **env):
        """Start generated `source` as train.py, without waiting. Any other program is a file of `tests/programs`."""
        return self.spawn(sys.executable, self.write("train.py", source), *arguments, **env)

    def run(self, source, *arguments, exit_code=0, **env):
        return self.start(source, *arguments, **env).finish(exit_code)

    def start_program(self, name, *arguments, **env):
        """Start a file of `tests/programs`, without waiting."""
        return self.spawn(sys.executable, PROGRAMS / name, *arguments, **env)

    def run_program(self, name, *arguments, exit_code=0, **env):
        return self.start_program(name, *arguments, **env).finish(exit_code)

    def start_ranks(self, name, count, *arguments, per_node=None, **env):
        """Start each rank of a program with torchrun's variables. `{node}` in a variable is replaced."""
        per_node = per_node or count
        shared = {
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": per_node,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        return [
            self.start_program(
                name,
                *arguments,
                **{**shared, "RANK": rank, "LOCAL_RANK": rank % per_node, "GROUP_RANK": rank // per_node},
                **{key: str(value).replace("{node}", str(rank // per_node)) for key, value in env.items()},
            )
            for rank in range(count)
        ]

    def run_ranks(self, name, count, *arguments, per_node=None, **env):
        return [rank.finish() for rank in self.start_ranks(name, count, *arguments, per_node=per_node, **env)]

    def torchrun(self, ranks, *arguments, **env):
        address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return self.spawn(
            sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", ranks, *arguments, **env
        )

    def cli(self, *arguments, exit_code=0, **env):
        is_local = not env and not any(str(word).startswith("runs:") for word in arguments)
        if arguments[0] in _READ_ONLY_COMMANDS and is_local:
            return self._cli_in_process(arguments, exit_code)
        return self.spawn(sys.executable, "-m", "itwin_profile", *arguments, **env).finish(exit_code)

    def _cli_in_process(self, arguments, exit_code):
        """Saves an interpreter's start. tests/integration/test_first_minutes.py runs these commands for real."""
        stdout, stderr, working_folder = io.StringIO(), io.StringIO(), Path.cwd()
        with (
            mock.patch.dict(os.environ, self.env, clear=True),
            mock.patch.object(sys, "argv", ["itwin-profile", *map(str, arguments)]),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            pytest.raises(SystemExit) as request,
        ):
            try:
                os.chdir(self.folder)
                cli.main()
            finally:
                os.chdir(working_folder)
        assert (request.value.code or 0) == exit_code, stderr.getvalue()
        return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())

    def recording(self, job=None):
        return open_recording(self.folder / (job or self.savedir))

    def summary(self, job=None):
        return summarize(self.recording(job))

    def recorded_s(self):
        with suppress(RecordingError):
            return self.summary().duration_s
        return 0.0

    def processes(self):
        """All that were started in this lab and still run."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.folder) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def check_jobs(self):
        """Every job that a test has made is held against the rules that need no truth."""
        for folder in {path.parents[1] for path in self.folder.glob("*/*/rank-*/*.samples.bin")}:
            with suppress(RecordingError):
                check_rules(summarize(open_recording(folder)))

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for started in self._started:
            started.popen.kill()
            started.popen.wait()
        self._cleanup.close()
