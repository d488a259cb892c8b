"""`run` and `attach`: measure a script, any command, or a job that is running already."""

import os
import shutil
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

from itwin_profile.cli.options import TrackingUri, with_settings
from itwin_profile.common.log import warn
from itwin_profile.common.text import encodable
from itwin_profile.errors import ConfigError
from itwin_profile.launch.config import WORKER_MODULE, LaunchConfig, settings_as_environment
from itwin_profile.settings import Settings

ExperimentName = Annotated[str | None, typer.Option(help="The MLflow experiment; by default MLFLOW_EXPERIMENT_NAME.")]
Name = Annotated[str | None, typer.Option(help="A name for the job, which MLflow shows and the other commands take.")]


@with_settings()
def run(
    script: Annotated[str, typer.Argument(help="A Python script, a module (with -m), or any command (after --).")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it as they are.")] = None,
    is_module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")] = False,
    num_nodes: Annotated[int | None, typer.Option(help="Nodes in the job; by default Slurm's, else 1.")] = None,
    node_rank: Annotated[int | None, typer.Option(help="This node's number. With none, all nodes start here.")] = None,
    nproc_per_node: Annotated[int | None, typer.Option(help="Ranks on each node; by default one per GPU.")] = None,
    master_addr: Annotated[str | None, typer.Option(help="Node 0's address; by default Slurm's first host.")] = None,
    master_port: Annotated[int | None, typer.Option(help="A free port on node 0.")] = None,
    sanity_serving: Annotated[
        bool, typer.Option("--sanity-serving", help="Check that the Lightning module can be served.")
    ] = False,
    tracking_uri: TrackingUri = None,
    experiment_name: ExperimentName = None,
    name: Name = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure a script or command without editing it.

    Put the options before it: `itwin-profile run --name baseline train.py --lr 0.1`, or
    `itwin-profile run -- bash train.sh`. The options about nodes start a script through torchrun.
    """
    from itwin_profile.launch.program import is_python_program

    _export_tracker(tracking_uri, experiment_name)
    name = name and encodable(name)
    layout = {
        "num_nodes": num_nodes,
        "node_rank": node_rank,
        "nproc_per_node": nproc_per_node,
        "master_addr": master_addr,
        "master_port": master_port,
    }
    words, is_script = [script, *(arguments or [])], is_module or is_python_program(script)
    if any(value is not None for value in layout.values()):
        if not (is_script or script.endswith(".py")) and shutil.which(script):
            raise ConfigError(f"the options about nodes start a Python script through torchrun, and {script} is none")
        options = {"is_module": is_module, "sanity_serving": sanity_serving, "name": name}
        return _launch(script, words[1:], **options, **layout, **settings)
    os.environ.update(settings_as_environment(settings))
    plan = LaunchConfig(is_module, sanity_serving=sanity_serving, name=name or None)
    if is_script:
        _become_script(words, plan)
    _run_command(words, plan)


@with_settings()
def attach(
    pid: Annotated[int, typer.Option(min=1, help="The job's process. Its children are measured too.")],
    tracking_uri: TrackingUri = None,
    experiment_name: ExperimentName = None,
    name: Name = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure the GPUs of a job that is running already, until it ends or you press Ctrl-C."""
    from itwin_profile.launch.attach import attach_to

    _export_tracker(tracking_uri, experiment_name)
    attach_to(pid, Settings.resolve(settings), name)


def _export_tracker(tracking_uri: str | None, experiment_name: str | None) -> None:
    from itwin_profile.loggers.mlflow.target import absolute_uri

    mlflow = {"MLFLOW_TRACKING_URI": tracking_uri and absolute_uri(tracking_uri)}
    mlflow["MLFLOW_EXPERIMENT_NAME"] = experiment_name
    os.environ.update({name: value for name, value in mlflow.items() if value})


def _become_script(words: list[str], plan: LaunchConfig) -> NoReturn:
    """A fresh interpreter in this same process: the script gets its signals and streams, and none of our state."""
    from itwin_profile.backends.registry import check_backend
    from itwin_profile.launch.program import check_program

    check_program(words[0], plan.is_module)
    check_backend(Settings.resolve({}))
    os.execve(sys.executable, [sys.executable, "-m", WORKER_MODULE, *words], {**os.environ, **plan.as_environment()})


def _run_command(words: list[str], plan: LaunchConfig) -> NoReturn:
    from itwin_profile.backends.registry import check_backend
    from itwin_profile.launch.command import run_command
    from itwin_profile.launch.signals import exit_like

    check_backend(settings := Settings.resolve({}))
    program = words[0] if shutil.which(words[0]) else shutil.which(os.path.join(".", words[0]))
    if program is None:
        exists = os.path.exists(words[0])
        hint = f"{words[0]} is not executable; try `run -- bash {words[0]}`"
        warn(f"error: {hint if exists else f'there is no script or command {words[0]}'}")
        raise typer.Exit(126 if exists else 127)  # As a shell would.
    exit_like(run_command([program, *words[1:]], settings, plan))


def _launch(script: str, arguments: list[str], **options: Any) -> None:
    from itwin_profile.delivery.worker import sync_notice
    from itwin_profile.launch import TrainerScript

    launch = TrainerScript(script, arguments, raise_exception=False, **options)
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwinding stops the nodes.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    launch.run()
    for result in launch.results:
        print(result)
    if launch.error is not None:
        if launch.job_folder is not None:
            warn(sync_notice("what was measured is kept", launch.job_folder))
        raise typer.Exit(launch.error.exit_code)
