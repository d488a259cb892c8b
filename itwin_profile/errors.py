"""The package's exceptions. The command line turns them into a message and an exit code."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class ProfileError(Exception):
    """A failure whose message is fit to show as it is."""


class ConfigError(ProfileError, ValueError):
    """A wrong setting, argument or configuration file; raised before any work starts."""


class RecordingError(ProfileError):
    """A recording that cannot be found or read."""


class NoGPUError(ProfileError, RuntimeError):
    """No driver answered, or it shows no device."""


class MissingExtraError(ProfileError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed; it comes with the extra itwin-profile[{extra}]"
        ) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    import difflib

    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names)}."
