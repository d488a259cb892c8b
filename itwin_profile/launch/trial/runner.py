"""Runs a command in turn without and with each change, and compares its rates."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from itwin_profile.errors import ProfileError
from itwin_profile.launch.config import TRIAL_VARIABLE, site_environment
from itwin_profile.launch.trial import sandbox
from itwin_profile.launch.trial.changes import CHANGES, Order, Timing
from itwin_profile.recording.steps import LoaderFacts

_NEEDS = "A trial needs a few seconds of steps or batches of torch, in a Python that has this package."
_POLL_S = 0.1
_SHOWN_LINES = 12
# So that libraries do not wait for a network, and nothing is taken for part of a real job.
_OFFLINE = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "COMET_MODE": "offline", "ITWIN_PROFILE_OFFLINE": "1"}
_REAL_RUN = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")


@dataclass(frozen=True)
class Gain:
    """What one change did."""

    change: str
    edit: str
    speedup: float | None = None  # None if the script failed with it
    noise: float = 0.0  # twice the standard error of that, over the rounds
    error: str | None = None


class ScriptFailedError(ProfileError):
    """The command ended before enough steps were timed."""


@dataclass(frozen=True)
class Trial:
    """`writable` are folders, beside the usual ones, in which the command's writes are to seem to succeed."""

    command: Sequence[str]
    seconds: float
    rounds: int
    writable: Sequence[Path]
    timeout_s: float  # of one run, beside its timed seconds

    def run(self, wanted: Sequence[str], say: Callable[[str], None]) -> list[Gain]:
        """The largest gain first. With no change `wanted`, all that apply are tried."""
        say("running it as it is")
        base = self._time(None)
        names = [name for name in wanted or CHANGES if CHANGES[name].applies(base)]
        for name in (name for name in wanted if name not in names):
            say(f"{name} would change nothing in this script")
        speedups: dict[str, list[float]] = {name: [] for name in names}
        errors: dict[str, str] = {}
        for number in range(self.rounds if names else 0):
            say(f"round {number + 1} of {self.rounds}: {', '.join(names)}")
            base = self._time(None) if number else base
            for name in (name for name in names if name not in errors):
                try:
                    speedups[name].append(self._time(name, base).calls_per_s / base.calls_per_s)
                except ScriptFailedError as error:
                    errors[name] = str(error)
        gains = [_gain(name, base, speedups[name], errors.get(name)) for name in names]
        return sorted(gains, key=lambda gain: -(gain.speedup or 0))

    def _time(self, change: str | None, base: Timing | None = None) -> Timing:
        with tempfile.TemporaryDirectory(prefix="itwin-profile-trial-") as folder, tempfile.TemporaryFile() as output:
            outbox = Path(folder).resolve()
            (outbox / "layers").mkdir()
            order = Order(
                str(outbox), self.seconds, change, *((base.advised_workers, base.advised_threads) if base else ())
            )
            env = {name: value for name, value in os.environ.items() if name not in _REAL_RUN}
            env.update({**_OFFLINE, **site_environment(), TRIAL_VARIABLE: json.dumps(asdict(order))})
            words = [sys.executable, "-I", "-S", sandbox.__file__, str(outbox), *self._folders(), "--", *self.command]
            process = subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            result, deadline = outbox / "timing.json", time.monotonic() + self.seconds + self.timeout_s
            try:
                while process.poll() is None and not result.exists():
                    if time.monotonic() > deadline:
                        raise ScriptFailedError(f"no steps were timed within --timeout, {self.timeout_s:g} s. {_NEEDS}")
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_S)
            finally:
                _stop(process)
            if result.exists():
                fields = json.loads(result.read_text())
                return Timing(**{**fields, "loader": fields["loader"] and LoaderFacts(**fields["loader"])})
            output.seek(max(output.seek(0, os.SEEK_END) - 10_000, 0))
            raise _failure(process.returncode, output.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])

    def _folders(self) -> list[str]:
        usual = [Path.cwd(), Path.home(), Path(tempfile.gettempdir()), Path("/tmp"), Path("/dev/shm")]
        return list({str(path.resolve()) for path in [*usual, *self.writable] if path.is_dir()})


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """With the sandbox's first process, the kernel ends all the others. The GPU is free only once they are gone."""
    import psutil

    with suppress(psutil.Error):
        for first in psutil.Process(process.pid).children() if process.poll() is None else ():
            first.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(60)
    process.kill()
    process.wait()


def _gain(name: str, base: Timing, speedups: list[float], error: str | None) -> Gain:
    if error:
        return Gain(name, CHANGES[name].edit(base), error=error)
    noise = 2 * statistics.stdev(speedups) / len(speedups) ** 0.5
    return Gain(name, CHANGES[name].edit(base), statistics.fmean(speedups), noise)


def _failure(exit_code: int, lines: list[str]) -> ProfileError:
    if exit_code == sandbox.REFUSED:
        return ProfileError(
            f"a trial must not be able to touch your files or your tracker, and here we cannot assure that "
            f"({' '.join(lines)}). It needs Linux 5.12 or later, with user namespaces allowed. Nothing was run"
        )
    text = "".join(f"\n  {line}" for line in lines)
    if "Read-only file system" in text:
        hint = "It wrote outside the usual folders: name that folder with --writable, and its writes are thrown away."
    elif exit_code:
        hint = "A trial has no network, so its data must be on disk already."
    else:
        hint = _NEEDS
    return ScriptFailedError(f"the command ended with {exit_code} before its steps were timed. {hint}{text}")
