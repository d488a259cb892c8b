"""`train` and `init`: training as a YAML file says."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer

from itwin_profile.cli.options import with_settings, writing
from itwin_profile.common.paths import own_command
from itwin_profile.errors import ConfigError


@with_settings()
def train(
    config: Annotated[Path, typer.Argument(help="A YAML file, such as configs/quickstart.yaml.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="key=value, such as config.batch_size=64.")] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Train as a YAML file says."""
    import json

    from itwin_profile.loggers.mlflow.target import name_source
    from itwin_profile.trainer.build import build_job

    name_source(config)
    flags = [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    job = build_job(config, [*(overrides or []), *flags])
    job.trainer.execute(**job.datasets)


def init(path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("quickstart.yaml")) -> None:
    """Write a starter configuration for `train`."""
    if path.exists():
        raise ConfigError(f"{path} exists already; give another name")
    with writing(path):
        path.write_bytes(resources.files("itwin_profile").joinpath("quickstart.yaml").read_bytes())
    print(f"Wrote {path}. Next: {own_command('train', path)}")
