"""Logs the hyperparameters that took effect, and names those that did not."""

from collections.abc import Iterable, Mapping
from typing import Any

from itwin_profile.common.log import warn
from itwin_profile.common.redaction import redact_params


class HyperparameterLog:
    """`resumed` holds the params of the checkpoint that the job goes on from, at `first_epoch`."""

    def __init__(self, logger: Any, resumed: Mapping[str, str] | None, first_epoch: int, tells: bool) -> None:
        self._logger, self._resumed, self._first_epoch, self._tells = logger, resumed, first_epoch, tells
        self._logged: dict[str, str] = {}
        self._named: set[str] = set()

    @property
    def params(self) -> dict[str, str]:
        """For a checkpoint."""
        return {**(self._resumed or {}), **self._logged}

    def add(self, params: Mapping[str, Any]) -> None:
        """MLflow cannot change a param, so one that a resume has changed gets a second name."""
        new = {name: value for name, value in params.items() if name not in self._logged}
        if not new:
            return
        texts = redact_params(new)
        self._logged.update({**dict.fromkeys(new, ""), **texts})
        earlier = self._resumed or {}
        changed = {name: text for name, text in texts.items() if earlier.get(name, text) != text}
        if changed and self._tells:
            listed = ", ".join(f"{name} is {text} (it was {earlier[name]})" for name, text in changed.items())
            warn(f"from epoch {self._first_epoch} on, {listed}")
        self._save({**new, **{f"from_epoch_{self._first_epoch}.{name}": text for name, text in changed.items()}})

    def name_unread(self, keys: Iterable[str], is_final: bool) -> None:
        keys = list(keys)
        if (new := [key for key in keys if key not in self._named]) and self._tells:
            outcome = "it had no effect" if len(new) == 1 else "they had no effect"
            warn(f"nothing has read {', '.join(new)}, so {outcome}{'' if is_final else ' in the first epoch'}")
        self._named.update(new)
        if keys and is_final:
            self._save({"unread_keys": ", ".join(keys)})

    def _save(self, params: dict[str, Any]) -> None:
        if self._logger is not None:
            self._logger.save_hyperparameters(params)
