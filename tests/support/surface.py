"""Describes what a user's program can rely on: names, parameters, commands and flags."""

import inspect
from dataclasses import fields, is_dataclass
from importlib import import_module


def parameters(function):
    """Each as "name" or "name=" (it has a default), after "*" if it cannot be given by position."""
    described = []
    for each in inspect.signature(function).parameters.values():
        mark = {each.KEYWORD_ONLY: "*", each.VAR_POSITIONAL: "...", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        described.append(f"{mark}{each.name}{'=' * (each.default is not each.empty)}")
    return described


def describe(dotted_name):
    """A function's parameters, or a class's with those of its public methods. An attribute has None."""
    module, _, name = dotted_name.rpartition(".")
    thing = getattr(import_module(module), name)
    if not inspect.isclass(thing):
        return {"()": parameters(thing)} if callable(thing) else {}
    members = dict.fromkeys(each.name for each in fields(thing)) if is_dataclass(thing) else {}
    for kind in reversed(thing.__mro__):
        for key in vars(kind) if kind.__module__.startswith("itwin_profile") else ():
            if not key.startswith("_") or key in ("__init__", "__enter__", "__call__"):
                member = inspect.getattr_static(thing, key)
                is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
                members[key] = parameters(getattr(thing, key)) if is_method else None
    return members


def commands():
    """Each command's arguments, in order, and its flags."""
    import typer

    from itwin_profile.cli import app

    root = typer.main.get_command(app)
    return {
        name: [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        for name, command in {"": root, **root.commands}.items()
    }


def json_keys(value, prefix=""):
    """Every path of keys in a JSON value."""
    if isinstance(value, list):
        return {key for each in value for key in json_keys(each, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, each in value.items() for path in (prefix + key, *json_keys(each, f"{prefix}{key}."))}
