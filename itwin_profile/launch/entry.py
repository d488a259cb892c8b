"""What a Python process below `run` does as it starts: it decides when, if ever, it is measured.

Most are helpers or launchers, so this module imports little. docs/scripts.md has the rules.
"""

import functools
import os
import sys
import sysconfig
from typing import NamedTuple

from itwin_profile.common.log import suppress_and_warn
from itwin_profile.common.ranks import launcher_rank
from itwin_profile.hooks.imports import before_import
from itwin_profile.launch import process
from itwin_profile.launch.config import TRIAL_VARIABLE, LaunchConfig
from itwin_profile.launch.shadowing import forget_shadowed

# By command or top-level module. They start ranks, or serve them, and train nothing themselves.
_NEVER_RANKS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "accelerate-launch"),
    *("accelerate.commands", "deepspeed", "deepspeed.launcher", "fabric", "horovodrun", "ray", "torch._inductor"),
    *("itwin-profile", "itwin_profile", "mlflow", "tensorboard", "wandb", "pip", "jupyter"),
}
_FRAMEWORKS = ("torch", "jax", "tensorflow", "paddle", "cupy")


class Program(NamedTuple):
    """What this interpreter was asked to run."""

    name: str  # a module, or a file's name; empty for `-c` and standard input
    folder: str  # that Python will search first
    is_users: bool  # as against installed

    @classmethod
    def of_this_process(cls) -> "Program":
        first = "".join(sys.argv[:1])
        if first == "-m":
            name = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
            top = name.partition(".")[0]
            return cls(name, "", os.path.exists(top) or os.path.exists(f"{top}.py"))
        if first in ("-c", "-", ""):
            return cls("", "", False)
        path = os.path.realpath(first)
        if "-packages/" in path:
            return cls(path.rpartition("-packages/")[2].replace("/", "."), os.path.dirname(path), False)
        is_installed = os.path.dirname(path) == os.path.realpath(sysconfig.get_path("scripts")) or "/bin/" in first
        return cls(os.path.basename(first), os.path.dirname(path), first.endswith(".py") or not is_installed)

    @property
    def is_never_a_rank(self) -> bool:
        parts = self.name.split(".")
        return not self.is_users and any(".".join(parts[:count]) in _NEVER_RANKS for count in range(1, 4))


@functools.cache
def enter() -> None:
    code = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-c"] else ""
    if code and sys.argv[-1].startswith("itwin-profile-") and "_bootstrap()" in code:  # One of our own helpers.
        return
    if TRIAL_VARIABLE in os.environ:
        from itwin_profile.launch.trial import probe

        probe.install()
        forget_shadowed(Program.of_this_process().folder)
        return
    with suppress_and_warn("this process is not measured"):
        program, plan, rank = Program.of_this_process(), LaunchConfig.from_environment(), launcher_rank()
        if program.is_never_a_rank or program.name.startswith("itwin_profile."):
            return
        process.follow_libraries(plan)
        is_root = plan.command_pid == os.getppid()
        is_new_rank = rank.world_size > 1 and [rank.global_rank, rank.world_size] != list(plan.launcher_rank)
        is_top_level = plan.measured_pid in (None, os.getpid())  # The same id after an `exec`.
        begin = functools.partial(process.begin, is_root=is_root, is_training=is_new_rank)
        if is_root or (program.is_users and (is_new_rank or is_top_level or not plan.is_below_rank)):
            begin()
        elif (is_new_rank or is_top_level) and "from multiprocessing." not in code:
            for framework in _FRAMEWORKS:
                before_import(framework, begin)
        forget_shadowed(program.folder)
