"""`run`: measures an unmodified script."""

import os
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer

from itwin_profile.cli.options import TrackingUri, with_settings
from itwin_profile.common.log import warn


@with_settings()
def run(
    script: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it as they are.")] = None,
    is_module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")] = False,
    num_nodes: Annotated[int | None, typer.Option(help="Nodes in the job; by default Slurm's, else 1.")] = None,
    node_rank: Annotated[int | None, typer.Option(help="This node; by default Slurm's, else all start here.")] = None,
    nproc_per_node: Annotated[int | None, typer.Option(help="Ranks on each node; by default one per GPU.")] = None,
    master_addr: Annotated[str | None, typer.Option(help="Node 0's address; by default Slurm's first host.")] = None,
    master_port: Annotated[int | None, typer.Option(help="A free port on node 0.")] = None,
    sanity_serving: Annotated[
        bool, typer.Option("--sanity-serving", help="Check that the Lightning module can be served.")
    ] = False,
    tracking_uri: TrackingUri = None,
    experiment_name: Annotated[str | None, typer.Option(help="By default MLFLOW_EXPERIMENT_NAME.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure an unmodified script. Options go before it; those about nodes start it through torchrun."""
    from itwin_profile.loggers.mlflow.target import absolute_uri

    mlflow = {"MLFLOW_TRACKING_URI": tracking_uri and absolute_uri(tracking_uri)}
    mlflow["MLFLOW_EXPERIMENT_NAME"] = experiment_name
    os.environ.update({name: value for name, value in mlflow.items() if value})
    layout = {
        "num_nodes": num_nodes,
        "node_rank": node_rank,
        "nproc_per_node": nproc_per_node,
        "master_addr": master_addr,
        "master_port": master_port,
    }
    if all(value is None for value in layout.values()):
        _become_script(script, arguments or [], is_module, sanity_serving, settings)
    _launch(script, arguments or [], is_module=is_module, sanity_serving=sanity_serving, **layout, **settings)


def _become_script(
    script: str, arguments: list[str], is_module: bool, sanity_serving: bool, settings: dict[str, Any]
) -> NoReturn:
    """A fresh interpreter in this same process: the script gets its signals and streams, and none of our state."""
    from itwin_profile.launch.config import WORKER_MODULE, LaunchConfig, settings_as_environment
    from itwin_profile.launch.program import check_program

    check_program(script, is_module)
    plan = LaunchConfig(is_module, sanity_serving=sanity_serving)
    env = {**os.environ, **settings_as_environment(settings), **plan.as_environment()}
    os.execve(sys.executable, [sys.executable, "-m", WORKER_MODULE, script, *arguments], env)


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
