"""`NodeRunner`: one node's torchrun."""

import subprocess
import sys
import time
from contextlib import suppress

from itwin_profile.launch.config import WORKER_MODULE
from itwin_profile.launch.mailbox import Failure, Mailbox, NodeResult
from itwin_profile.launch.nodes import LOOPBACK, Node

_STOP_TIMEOUT_S = 40.0  # torchrun gives its ranks 30 s.


class NodeRunner:
    """One node's torchrun. Subclass it to change `command`, or to act in `on_before_run` and `on_after_run`."""

    def __init__(self, node: Node, script_path: str, script_args: list[str], env: dict[str, str], mailbox: Mailbox):
        self.node, self.script_path, self.script_args, self.env = node, script_path, script_args, env
        self.mailbox = mailbox
        self.result: NodeResult | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        node = self.node
        options = [f"--nnodes={node.num_nodes}", f"--node-rank={node.node_rank}"]
        options += [f"--nproc-per-node={node.nproc_per_node}"]
        options += [f"--master-addr={node.master_addr}", f"--master-port={node.master_port}"]
        # Without `--`, torchrun takes some of the script's flags for short forms of its own.
        program = ["--module", "--", WORKER_MODULE, self.script_path, *self.script_args]
        torchrun = "itwin_profile.launch.loopback_torchrun" if node.master_addr == LOOPBACK else "torch.distributed.run"
        return [sys.executable, "-m", torchrun, *options, *program]

    def on_before_run(self) -> None:
        """`script_args` and `env` can still be changed here."""

    def on_after_run(self) -> None:
        """The node has ended, well or not; `exit_code` and `result` are set."""

    def start(self) -> None:
        self.on_before_run()
        self._process = subprocess.Popen(self.command(), env=self.env)

    @property
    def exit_code(self) -> int | None:
        """torchrun's. None while it runs."""
        return None if self._process is None else self._process.poll()

    @property
    def failure(self) -> Failure | None:
        """Known as soon as a rank has raised. One that was killed shows only when torchrun ends."""
        exit_code, posted = self.exit_code, self.mailbox.first_failure
        if posted is not None or not exit_code:
            return posted
        return Failure(self.node.node_rank, 1, f"torchrun exited with {exit_code}; see its output", time.time())

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def conclude(self) -> None:
        """Wait for a node that has ended or was asked to."""
        if self._process is None:
            return
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._kill(self._process)
        self.result = self.mailbox.result
        self.on_after_run()

    @staticmethod
    def _kill(process: "subprocess.Popen[bytes]") -> None:
        import psutil

        with suppress(psutil.Error):  # Not the ranks' samplers, which close their recordings and go.
            for rank in psutil.Process(process.pid).children():
                rank.kill()
        process.kill()
        process.wait()
