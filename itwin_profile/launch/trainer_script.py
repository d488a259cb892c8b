"""`TrainerScript`: an unmodified script on one node or many, through torchrun."""

import os
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from itwin_profile.backends.registry import check_backend
from itwin_profile.common.log import warn
from itwin_profile.common.ranks import Rank
from itwin_profile.errors import ConfigError, ProfileError, import_extra
from itwin_profile.launch.config import LaunchConfig, settings_as_environment
from itwin_profile.launch.mailbox import Failure, Mailbox, NodeResult
from itwin_profile.launch.nodes import Node, plan_nodes, visible_gpus
from itwin_profile.launch.peers import Peers
from itwin_profile.launch.program import check_program
from itwin_profile.launch.runner import NodeRunner
from itwin_profile.recording.job_id import identify_job
from itwin_profile.settings import Settings

_CHECK_PERIOD_S = 0.25


class ScriptError(ProfileError, RuntimeError):
    """A node failed. The message holds the first error."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class TrainerScript:
    """Runs a script on `num_nodes` nodes of `nproc_per_node` ranks, and measures each rank.

    With a `node_rank`, given or from Slurm, it starts that node. With none it starts them all on this
    machine, and shares the GPUs out. `num_nodes=None` is Slurm's count; `nproc_per_node` is by default one
    per GPU. `settings` are those of `GPUMonitor`.
    """

    def __init__(
        self,
        script_path: str | os.PathLike[str],
        script_args: Sequence[Any] | str | None = None,
        num_nodes: int | None = 1,
        env: Mapping[str, Any] | None = None,
        sanity_serving: bool = False,
        raise_exception: bool = True,
        *,
        nproc_per_node: int | None = None,
        node_rank: int | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
        is_module: bool = False,
        script_runner: type[NodeRunner] = NodeRunner,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self.script_path, self.script_args = os.fspath(script_path), _split(script_args)
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.sanity_serving, self.raise_exception = sanity_serving, raise_exception
        self._is_module, self._runner_class, self._name = is_module, script_runner, name
        check_program(self.script_path, is_module, self.env.get("PYTHONPATH", "").split(os.pathsep))
        if not (isinstance(script_runner, type) and issubclass(script_runner, NodeRunner)):
            raise ConfigError(f"script_runner must be a subclass of NodeRunner, not {script_runner!r}")
        self._settings = Settings.resolve(settings)
        check_backend(self._settings)
        given = {name: getattr(self._settings, name) for name, value in settings.items() if value is not None}
        self._environment = {**os.environ, **self.env, **settings_as_environment(given)}
        self._gpus = visible_gpus(self._settings, self._environment)

        def nodes(ranks_per_node: int) -> list[Node]:
            return plan_nodes(num_nodes, node_rank, ranks_per_node, master_addr, master_port, self._environment)

        self.nodes = nodes(max(len(self._gpus[1]) // len(nodes(1)), 1) if nproc_per_node is None else nproc_per_node)
        _require("torch", "torch")
        for module in ("fastapi", "uvicorn") if sanity_serving else ():
            _require(module, "serving")

        self.has_finished = False  # True once every node that was started here has succeeded
        self.error: ScriptError | None = None
        self.job_folder: Path | None = None
        self.results: list[NodeResult] = []

    @property
    def best_model_paths(self) -> list[str | None]:
        """One for each node that was started here."""
        paths = {result.node_rank: result.best_model_path for result in self.results}
        return [paths.get(node.node_rank) for node in self.nodes]

    @property
    def best_model_path(self) -> str | None:
        """The first node's best checkpoint, or its last where none was scored."""
        return self.results[0].best_model_path if self.results else None

    @property
    def best_model_score(self) -> float | None:
        return self.results[0].best_model_score if self.results else None

    @property
    def monitor(self) -> str | None:
        """The name of the metric that is scored."""
        return self.results[0].monitor if self.results else None

    def run(self) -> "TrainerScript":
        """Returns when the nodes have ended. If one fails, the others are stopped."""
        self.has_finished, self.error = False, None
        with tempfile.TemporaryDirectory(prefix="itwin-profile-") as folder:
            shared = self._shared_environment()
            runners = [self._make_runner(node, shared, Path(folder, str(node.node_rank))) for node in self.nodes]
            try:
                for runner in runners:
                    runner.start()
                failure = self._wait_for_all(runners) if self._is_on_one_machine else self._wait_with_peers(*runners)
            finally:
                for runner in runners:
                    runner.ask_to_stop()
                for runner in runners:
                    runner.conclude()
                self.results = [runner.result for runner in runners if runner.result is not None]
                self.job_folder = runners[0].mailbox.job_folder
        if failure is None:
            self.has_finished = True
            if self.sanity_serving and not self.results:
                warn("sanity_serving checked nothing: the script fitted no Lightning Trainer")
            return self
        self.error = ScriptError(str(failure), failure.exit_code)
        if self.raise_exception:
            raise self.error
        warn(str(self.error))
        return self

    @property
    def _is_on_one_machine(self) -> bool:
        return len(self.nodes) == self.nodes[0].num_nodes

    def _shared_environment(self) -> dict[str, str]:
        if not self._is_on_one_machine:  # The ranks agree on a job through torchrun or Slurm.
            return self._environment
        job = identify_job(self._settings, Rank(), name=self._name)
        return {**settings_as_environment({"job_id": job.job_id}), **self._environment}

    def _make_runner(self, node: Node, shared: dict[str, str], mailbox: Path) -> NodeRunner:
        mailbox.mkdir()
        serves = self.sanity_serving and node.node_rank == 0
        plan = LaunchConfig(
            self._is_module,
            str(mailbox),
            node.num_nodes,
            node.nproc_per_node,
            self._is_on_one_machine,
            serves,
            self._name,
        )
        env = {**shared, **plan.as_environment()}
        (variable, gpus), each = self._gpus, node.nproc_per_node
        if len(self.nodes) > 1 and len(gpus) >= len(self.nodes) * each:
            env[variable] = ",".join(gpus[node.node_rank * each : (node.node_rank + 1) * each])
        return self._runner_class(node, self.script_path, list(self.script_args), env, Mailbox(mailbox))

    def _wait_for_all(self, runners: list[NodeRunner]) -> Failure | None:
        while None in (exit_codes := [runner.exit_code for runner in runners]) and not any(exit_codes):
            time.sleep(_CHECK_PERIOD_S)
        if not any(exit_codes):
            return None
        failures = [failure for runner in runners if (failure := runner.failure)]
        return min(failures, key=lambda failure: failure.unix_time)

    def _wait_with_peers(self, runner: NodeRunner) -> Failure | None:
        peers, mailbox, told = Peers(runner.node), runner.mailbox, None
        while (exit_code := runner.exit_code) != 0:
            own = runner.failure
            # Node 0's store goes with its torchrun.
            if told is None and mailbox.job_folder and not (exit_code and runner.node.node_rank == 0):
                told = peers.exchange(own, mailbox.successes >= runner.node.nproc_per_node)
            if exit_code or (told and not own):  # A rank that has failed gets the time to deliver its samples.
                return told or own
            time.sleep(_CHECK_PERIOD_S)
        return None


def _split(script_args: Sequence[Any] | str | None) -> list[str]:
    try:
        return (
            shlex.split(script_args)
            if isinstance(script_args, str)
            else [str(argument) for argument in script_args or ()]
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"script_args must be a list, or a string as a shell takes it ({error})") from None


def _require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        import_extra(module, extra)
