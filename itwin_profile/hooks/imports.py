"""Acts on a library when the script imports it, so that we never import one that it does not use."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from itwin_profile.common.log import suppress_and_warn

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    def act(module: ModuleType) -> None:
        with suppress_and_warn(f"cannot follow {name}"):
            action(module)

    if name in sys.modules:
        act(sys.modules[name])
    else:
        _Finder.installed().after.setdefault(name, []).append(act)


def before_import(name: str, action: Callable[[], None]) -> None:
    _Finder.installed().before.setdefault(name, []).append(action)


class _Finder:
    """Finds the chosen modules as usual, and wraps their loaders."""

    def __init__(self) -> None:
        self.before: dict[str, list[Callable[[], None]]] = {}
        self.after: dict[str, list[Action]] = {}
        self._searching: set[str] = set()

    @classmethod
    @functools.cache
    def installed(cls) -> "_Finder":
        sys.meta_path.insert(0, finder := cls())
        return finder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (name not in self.before and name not in self.after) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """Loads a module as usual, between the actions."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        for before in self._finder.before.pop(name, ()):
            before()
        self._loader.exec_module(module)
        for after in self._finder.after.pop(name, ()):
            after(module)
