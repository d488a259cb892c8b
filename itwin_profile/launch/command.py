"""`run -- COMMAND`: the parent of any command. Its Python processes measure themselves, and this measures the rest."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil

from itwin_profile.common.launch import Launch
from itwin_profile.common.log import log, suppress_and_warn, warn, warn_once
from itwin_profile.common.ranks import Rank, launcher_rank
from itwin_profile.launch.config import LaunchConfig, entry_environment, settings_as_environment
from itwin_profile.launch.job import DefaultTarget, begin_launch, command_target, finalize_command
from itwin_profile.launch.mailbox import Mailbox, make_mailbox_folder
from itwin_profile.launch.signals import Child
from itwin_profile.monitor.measured_call import MeasuredCall
from itwin_profile.recording.events import COMMAND
from itwin_profile.settings import DEMO_BACKEND, Settings

_KILLING = {signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGXCPU, signal.SIGUSR1, signal.SIGUSR2}


def run_command(command: Sequence[str], settings: Settings, plan: LaunchConfig) -> int:
    """Returns the command's exit code, which is negative for a signal."""
    mailbox = Mailbox(folder := make_mailbox_folder())
    try:
        return _run(command, settings, replace(plan, mailbox=folder or os.devnull), mailbox)
    finally:
        mailbox.remove()


def _run(command: Sequence[str], settings: Settings, plan: LaunchConfig, mailbox: Mailbox) -> int:
    """One call measures the whole command from outside. It counts for the times and the GPUs that no rank covers."""
    child, launched_at = Child(), time.time()
    launch, rank = begin_launch(settings, plan.name), launcher_rank()
    call = MeasuredCall(
        settings,
        rank,
        launch.job,
        subject=COMMAND,
        tree=os.getpid(),
        launch=launch,
        find_default_target=partial(command_target, DefaultTarget(), rank, launch.job, mailbox),
        say=log.debug if settings.backend == DEMO_BACKEND else warn_once,  # That GPU follows a Python process alone.
    )
    with suppress_and_warn("only the command's Python processes are measured"):
        call.start()

    exit_code = 127  # as a shell has it
    try:
        exit_code = child.run(command, _environment(settings, plan, launch, rank))
    except OSError as error:
        warn(f"error: cannot run {command[0]} ({error.strerror})")
    child.accept_interrupts()
    with suppress(KeyboardInterrupt), suppress_and_warn("the job's last steps failed"):
        outcome = _outcome(exit_code, child.received)
        call.observer.failure = _failure(exit_code, child.received)
        call.stop(outcome, is_quiet=bool(mailbox.ranks_below), finalizes=False)
        finalize_command(call, outcome, mailbox, launched_at)
        if mailbox.result is not None:
            warn(str(mailbox.result))
    return exit_code


def _environment(settings: Settings, plan: LaunchConfig, launch: Launch, rank: Rank) -> dict[str, str]:
    plan = replace(plan, command_pid=os.getpid(), launcher_rank=(rank.global_rank, rank.world_size))
    env = {**os.environ, **plan.as_environment(), **entry_environment(), **launch.as_environment()}
    if "LC_CTYPE" not in psutil.Process().environ():  # Python sets it for itself in the C locale.
        env.pop("LC_CTYPE", None)
    return {**env, **settings_as_environment({"savedir": settings.savedir})}


def _outcome(exit_code: int, signals: set[int]) -> str:
    was_asked_to_stop = bool(signals & {signal.SIGTERM, signal.SIGHUP})
    if -exit_code in _KILLING or (was_asked_to_stop and (exit_code != 0 or "SLURM_JOB_ID" in os.environ)):
        return "killed"
    return "raised" if exit_code else "returned"


def _failure(exit_code: int, signals: set[int]) -> dict[str, str] | None:
    """In place of an exception's type: the signal that ended the command, or that it was sent, or else its status."""
    if not exit_code:
        return None
    ending = next((number for number in (-exit_code, *signals) if number in set(signal.Signals)), None)
    error = f"exit status {exit_code}" if ending is None else signal.Signals(ending).name
    return {"error": error, "location": "", "source": ""}
