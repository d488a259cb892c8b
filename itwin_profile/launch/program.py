"""Finds the user's script or module, and runs it as `python` would."""

import builtins
import os
import shutil
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec, module_from_spec
from types import ModuleType, TracebackType
from typing import Any

from itwin_profile.errors import ConfigError
from itwin_profile.launch.shadowing import forget_shadowed


def check_program(target: str, is_module: bool, search_path: Sequence[str] = ()) -> None:
    """Refuse what is not there, without running any of it. Modules are also sought in `search_path`."""
    if is_module:
        if not _has_module(target, [os.getcwd(), *search_path]):
            raise ConfigError(f"there is no module '{target}' to run")
    elif not os.path.exists(target):
        raise ConfigError(f"there is no script {target}")
    elif _is_bundle(target) and PathFinder.find_spec("__main__", [target]) is None:
        raise ConfigError(f"{target} is not a script, and has no __main__.py")


def is_python_program(target: str) -> bool:
    """Whether `run` takes its first word for a script of this interpreter's, and not for a command."""
    if _names_another_python(target):
        return False
    if target.endswith((".py", ".pyc")):
        return True
    if not os.path.exists(target) or (os.sep not in target and shutil.which(target)):
        return False
    if _is_bundle(target):
        return True
    with suppress(OSError), open(target, "rb") as file:
        first_line = file.readline(200)
        return b"python" in first_line if first_line.startswith(b"#!") else _looks_like_python(target)
    return False


def _names_another_python(target: str) -> bool:
    """Whether a shell would run this path by its `#!` line, and with another environment than ours."""
    with suppress(OSError), open(target, "rb") as file:
        first_line = os.fsdecode(file.readline(1000))
        if os.sep in target and os.access(target, os.X_OK) and first_line.startswith("#!"):
            words = [word for word in first_line[2:].split() if os.path.basename(word) != "env" and word != "-S"]
            python = shutil.which(words[0]) if words else None
            return python is not None and (
                os.path.dirname(python) != os.path.dirname(sys.executable) or bool(words[1:])
            )
    return False


def _looks_like_python(path: str) -> bool:
    return not path.endswith((".sh", ".bash", ".sbatch", ".slurm")) and not os.access(path, os.X_OK)


def run_program(target: str, is_module: bool, arguments: Sequence[str]) -> None:
    """Unlike runpy's, this `__main__` stays in place afterwards, for threads and exit handlers that pickle."""
    sys.argv[:] = [target, *arguments]
    sys.orig_argv[1:] = ["-m", *sys.argv] if is_module else sys.argv
    path = os.path.abspath(target)
    if is_module:
        forget_shadowed("")
        spec = _module_spec(target)
        sys.argv[0] = spec.origin or target
        main, name = module_from_spec(spec), spec.name
    elif _is_bundle(target):
        _set_first_search_folder(path)
        main, name = module_from_spec(_found(PathFinder.find_spec("__main__", [path]), target)), "__main__"
    else:
        _set_first_search_folder(os.path.dirname(os.path.realpath(target)))
        main, name = ModuleType("__main__"), "__main__"
        loader = (SourcelessFileLoader if path.endswith(".pyc") else _UncachedLoader)(name, path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    vars(main).update(__name__="__main__", __builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # The second is its name in spawned children.
    exec(vars(main)["__loader__"].get_code(name), vars(main))


def users_part(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that started the script."""
    ours = (os.path.dirname(__file__) + os.sep, "<frozen importlib")
    while traceback is not None and traceback.tb_frame.f_code.co_filename.startswith(ours):
        traceback = traceback.tb_next
    return traceback


class _UncachedLoader(SourceFileLoader):
    """Python keeps no bytecode for a script."""

    def get_code(self, fullname: str) -> Any:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _is_bundle(target: str) -> bool:
    return os.path.isdir(target) or (os.path.isfile(target) and zipfile.is_zipfile(target))


def _set_first_search_folder(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
        forget_shadowed(folder)


def _module_spec(name: str) -> ModuleSpec:
    spec = _found(find_spec(name), name)
    return spec if spec.submodule_search_locations is None else _module_spec(f"{name}.__main__")


def _found(spec: ModuleSpec | None, name: str) -> ModuleSpec:
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name}")
    return spec


def _has_module(name: str, search_path: list[str]) -> bool:
    top, *rest = name.split(".")
    if not all((top, *rest)):
        return False
    spec = PathFinder.find_spec(top, search_path) or find_spec(top)
    for part in [*rest, "__main__"]:
        if spec is None or spec.submodule_search_locations is None:
            return spec is not None and part == "__main__"
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec is not None
