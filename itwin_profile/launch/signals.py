"""Runs a command as a child that gets signals, and ends, as it would in our place."""

import errno
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGXCPU),
}
# It holds the same signals as we do. If it has one too, that went to the whole process group or Slurm step, and the
# command has it already. If we are killed outright, it kills the command.
_WITNESS = """
import os, signal, sys
for line in sys.stdin:
    print(int(signal.sigtimedwait([int(line)], 0.05) is not None), flush=True)
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


class Child:
    """Make it before any thread, which must inherit the held signals."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        self.received: set[int] = set()

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Returns the exit code, which is negative for a signal."""
        try:
            pid = self._spawn(command, env)
            witness = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, str(pid)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            with witness:
                try:
                    return self._wait(pid, witness)
                finally:
                    witness.kill()
        finally:
            while signal.sigtimedwait(_PASSED_ON, 0):
                pass

    def accept_interrupts(self) -> None:
        """Let Ctrl-C cut our finishing short. Slurm's further SIGTERMs must not."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def _spawn(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        try:
            return os.posix_spawnp(command[0], list(command), env, setsigmask=self._mask, setsigdef=ignored_by_python)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return self._spawn(["bash", *command], env)  # A script with no `#!` line, as a shell takes it.

    def _wait(self, pid: int, witness: "subprocess.Popen[bytes]") -> int:
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            info = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, 1.0)
            if info is not None and info.si_signo != signal.SIGCHLD:
                self.received.add(info.si_signo)
                if not _has_too(witness, info.si_signo):
                    os.kill(pid, info.si_signo)
        self.received |= signal.sigpending()
        return os.waitstatus_to_exitcode(ended[1])


def exit_like(exit_code: int) -> NoReturn:
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core that matters is the command's.
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-exit_code})
        signal.raise_signal(-exit_code)
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _has_too(witness: "subprocess.Popen[bytes]", number: int) -> bool:
    assert witness.stdin is not None and witness.stdout is not None
    with suppress(OSError):
        os.write(witness.stdin.fileno(), b"%d\n" % number)
        return witness.stdout.readline() == b"1\n"
    return False
