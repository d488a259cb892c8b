"""Turns logged texts, figures, models and the like into files."""

import inspect
import json
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from itwin_profile.errors import ConfigError

_SUFFIXES = {"text": ".txt", "dict": ".json", "figure": ".png", "image": ".png", "torch": ".pt", "model": ".pt"}
_KNOWN_SUFFIXES = {*_SUFFIXES.values(), ".md", ".log", ".csv", ".yaml", ".html", ".jpg", ".svg", ".pdf", ".pth"}


def relative_path(identifier: str) -> PurePosixPath:
    path = PurePosixPath(identifier)
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise ConfigError(f"'{identifier}' names a logged file, so it must be a relative path without '..'")
    return path


def save_item(item: Any, identifier: str, kind: str, folder: Path) -> Path:
    """Write `item` below `folder`, and return the file or folder made."""
    path = folder / relative_path(identifier)
    if kind == "artifact":  # As in itwinai, the identifier is the folder that receives it.
        path /= Path(item).name
    elif path.suffix not in _KNOWN_SUFFIXES:
        is_plotly = hasattr(item, "write_html")
        path = path.with_name(path.name + (".html" if is_plotly else _SUFFIXES[kind]))
    path.parent.mkdir(parents=True, exist_ok=True)
    _WRITERS[kind](item, path)
    return path


def save_mlflow_model(model: Any, identifier: str, folder: Path) -> Path:
    """In the form that `mlflow.pytorch.load_model` reads."""
    import mlflow.pytorch
    import torch

    path = folder / relative_path(identifier)
    # Naming the requirements spares the seconds that MLflow takes to infer them.
    options: dict[str, Any] = {"pip_requirements": [f"torch=={torch.__version__.split('+')[0]}"]}
    if "serialization_format" in inspect.signature(mlflow.pytorch.save_model).parameters:
        options["serialization_format"] = "pickle"  # The alternative needs an example input.
    mlflow.pytorch.save_model(model, str(path), **options)
    return path


def _write_dict(item: Any, path: Path) -> None:
    text = json.dumps(item, indent=2, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    path.write_text(text, encoding="utf-8")


def _write_figure(item: Any, path: Path) -> None:
    (item.write_html if hasattr(item, "write_html") else item.savefig)(path)


def _write_image(item: Any, path: Path) -> None:
    if hasattr(item, "save"):
        item.save(path)
    else:
        from matplotlib.image import imsave

        imsave(path, item)


def _write_torch(item: Any, path: Path) -> None:
    import torch

    torch.save(item, path)


def _copy(item: Any, path: Path) -> None:
    if Path(item).is_dir():
        shutil.copytree(item, path, dirs_exist_ok=True)
    else:
        shutil.copyfile(item, path)


_WRITERS: dict[str, Any] = {
    "text": lambda item, path: path.write_text(str(item), encoding="utf-8"),
    "dict": _write_dict,
    "figure": _write_figure,
    "image": _write_image,
    "torch": _write_torch,
    "model": lambda item, path: _write_torch(item.state_dict(), path),
    "artifact": _copy,
}
