"""The parts of a trainer that have a state, and how a resume or a new job takes that state over."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from itwin_profile.common.log import warn
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError
from itwin_profile.trainer.schedule import SCHEDULER_TYPES
from itwin_profile.trainer.sharding import sharded_like
from itwin_profile.trainer.strategies import unwrapped

_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # It has moved in torch 2.3.
_STATEFUL = (nn.Module, Optimizer, *SCHEDULER_TYPES, _SCALER)
_KIND, _SCHEDULED_BY = "kind", "scheduled by"

Options = dict[str, str]


def stateful_parts(trainer: object) -> dict[str, Any]:
    """By the names of their attributes. So a subclass's second model or optimiser is saved with no code for it."""
    parts = {name: unwrapped(value) for name, value in vars(trainer).items() if isinstance(value, _STATEFUL)}
    if "loss" in parts and not list(parts["loss"].parameters()):  # Its class weights are settings, and not learnt.
        del parts["loss"]
    return parts


def saved_states(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    main = {name: checkpoint.get(name) for name in ("model", "optimizer")}
    return {name: state for name, state in {**main, **checkpoint.get("parts", {})}.items() if state}


def load_part(name: str, part: Any, state: Any) -> None:
    if not isinstance(part, _STATEFUL):
        warn(f"the checkpoint's {name} is not loaded, since the trainer has none after its set-up")
        return
    try:
        part = unwrapped(part)
        if isinstance(part, nn.Module):  # The weights may be those of a compiled model.
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "_orig_mod.")
        part.load_state_dict(sharded_like(part, state))
    except Exception as error:
        raise ConfigError(f"the checkpoint's {name} does not fit this one ({describe(error)})") from error


class FreshParts:
    """A trainer's optimisers, schedulers and scalers as its set-up has made them.

    A checkpoint holds their options of that time. Those that differ now are the user's new wishes, under whatever
    key they were set. The others may have been changed by training, and are restored.
    """

    def __init__(self, trainer: object) -> None:
        self._parts = {name: part for name, part in stateful_parts(trainer).items() if not isinstance(part, nn.Module)}
        self._states = {name: copy.deepcopy(part.state_dict()) for name, part in self._parts.items()}
        self.options = {
            name: {**_options_in(state), _KIND: type(self._parts[name]).__name__}
            for name, state in self._states.items()
        }
        for name, part in self._parts.items():
            self.options[name][_SCHEDULED_BY] = ", ".join(self._schedulers_of(part))

    def only_weights(self, checkpoint: Mapping[str, Any], trainer: object) -> dict[str, Any]:
        """The checkpoint as if it had been written before the first step."""
        modules = [name for name, part in stateful_parts(trainer).items() if isinstance(part, nn.Module)]
        weights = {name: state for name, state in checkpoint.get("parts", {}).items() if name in modules}
        progress = {
            "epochs_done": 0,
            "steps_done": 0,
            "updates_done": 0,
            "best_validation_loss": float("inf"),
            "epochs_since_best": 0,
        }
        return {**checkpoint, **progress, "optimizer": self._states.get("optimizer"), "parts": weights}

    def restore(self) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(copy.deepcopy(self._states[name]))

    def fitting(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """The checkpoint without the schedulers that are of another kind now. Another optimiser is refused."""
        others = []
        for name, earlier in _earlier_options(checkpoint).items():
            kind = self.options.get(name, {}).get(_KIND)
            if name in self._parts and earlier.get(_KIND, kind) != kind:
                if isinstance(self._parts[name], Optimizer):
                    raise ConfigError(
                        f"resume cannot change the {name} from {earlier[_KIND]} to {kind}; "
                        "from_checkpoint starts a new job from those weights"
                    )
                others.append(name)
        parts = {name: state for name, state in checkpoint.get("parts", {}).items() if name not in others}
        return {**checkpoint, "parts": parts}

    def apply_changes(self, checkpoint: Mapping[str, Any], turns: int) -> None:
        """After the checkpoint is loaded. A schedule is run again from its start: `lr_scheduler` for `turns`."""
        earlier = _earlier_options(checkpoint)
        changed = {name: _changed_keys(earlier.get(name, {}), options) for name, options in self.options.items()}
        for name, part in self._parts.items():
            if not isinstance(part, Optimizer):
                continue
            schedulers = self._schedulers_of(part)
            has_new_rate = any(key.endswith(("lr", _SCHEDULED_BY)) for key in changed[name])
            has_new_schedule = has_new_rate or any(changed[each] for each in schedulers)
            for number, fresh in enumerate(self._states[name]["param_groups"]):
                keys = [key for key in fresh if has_new_schedule or f"{number}.{key}" in changed[name]]
                part.param_groups[number].update({key: fresh[key] for key in keys if key != "params"})
            for each in schedulers if has_new_schedule else ():
                self._run_again(each, turns if each == "lr_scheduler" else self._parts[each].last_epoch)

    def _schedulers_of(self, optimizer: Any) -> list[str]:
        return [name for name, part in self._parts.items() if getattr(part, "optimizer", None) is optimizer]

    def _run_again(self, name: str, turns: int) -> None:
        scheduler = self._parts[name]
        scheduler.load_state_dict(copy.deepcopy(self._states[name]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimiser has not stepped.
            for _ in range(0 if isinstance(scheduler, ReduceLROnPlateau) else turns):
                scheduler.step()


def _options_in(state: Mapping[str, Any]) -> Options:
    groups = state.get("param_groups", [state])
    return {
        f"{number}.{key}": repr(value)
        for number, group in enumerate(groups)
        for key, value in group.items()
        if key != "params"
    }


def _earlier_options(checkpoint: Mapping[str, Any]) -> dict[str, Options]:
    """A checkpoint of 0.1.0 has none. Its optimiser still has those of the start, but for a subclass's schedule."""
    if "options" in checkpoint:
        return dict(checkpoint["options"])
    options = _options_in(checkpoint.get("optimizer") or {})
    if "0.initial_lr" in options:
        return {"optimizer": {key: value for key, value in options.items() if key.endswith(("initial_lr", "decay"))}}
    return {"optimizer": {**options, _SCHEDULED_BY: ""}}


def _changed_keys(earlier: Options, now: Options) -> set[str]:
    """A new release of torch adds options, which are no change."""
    return {key for key in earlier.keys() & now.keys() if earlier[key] != now[key]}
