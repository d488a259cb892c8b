"""Logs to Weights & Biases."""

import glob
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from itwin_profile.common.processes import update_environment
from itwin_profile.common.redaction import redact_params
from itwin_profile.errors import import_extra
from itwin_profile.loggers.base import DEFAULT_EXPERIMENT, DEFAULT_SAVEDIR, Logger, subfolder
from itwin_profile.loggers.entries import Metrics
from itwin_profile.loggers.files import save_item
from itwin_profile.recording.layout import new_id

_TRAINERS_VARIABLES = ("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_RUN_ID", "WANDB_RESUME")


def mode_of(run: Any) -> str | None:
    """disabled or offline, for a W&B run that sends nothing. Ours must then send nothing either."""
    if getattr(run, "disabled", False) is True:
        return "disabled"
    return "offline" if run.offline else None


class WandBLogger(Logger):
    """Makes one run per rank, and a second for its samples, all in one `group`.

    A W&B run has a single step counter, which only moves forwards. Samples in the user's run would
    advance it, and W&B would then drop what the user logs at their own, lower, steps.
    """

    takes_job_totals = True

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        project_name: str = DEFAULT_EXPERIMENT,
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] | None = None,
        offline_mode: bool = False,
        group: str | None = None,
        entity: str | None = None,
    ) -> None:
        if find_spec("wandb") is None:
            import_extra("wandb", "wandb")
        super().__init__(subfolder(savedir, "wandb"), log_freq, log_on_workers)
        self.project_name = project_name
        self.offline_mode = offline_mode
        self.group = group
        self.entity = entity
        self._run: Any = None
        self._users_mode: str | None = None  # for the sampler's copy: that of the user's own run
        self._exit_code = 0

    def __getstate__(self) -> dict[str, Any]:
        users_run = getattr(sys.modules.get("wandb"), "run", None)
        return {**vars(self), "_run": None, "_users_mode": mode_of(users_run) if users_run else None}

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        super().create_logger_context(rank)
        if not self.should_log() or self._run is not None:
            return
        options: dict[str, Any] = {"name": f"worker_{rank}"}
        if self.in_sampler:
            # The trainer's service dies with the trainer, and its run or its sweep's trial is not ours.
            update_environment(dict.fromkeys(_TRAINERS_VARIABLES))
            quiet = {"silent": True, "console": "off", "x_disable_stats": True, "x_disable_meta": True}
            name = "gpu_job" if self.is_for_job else f"gpu_{rank}"
            options = {"name": name, "job_type": "gpu-monitor", "id": new_id(), "settings": quiet}
        self.savedir.mkdir(parents=True, exist_ok=True)
        wandb = import_extra("wandb", "wandb")
        self._is_users_run = wandb.run is not None
        self._run = wandb.run or wandb.init(
            dir=self.savedir,
            project=self.project_name,
            entity=self.entity,
            group=self.group or kwargs.get("job_id"),
            mode=self._users_mode or ("offline" if self.offline_mode else None),
            **options,
        )
        self.run_id, self._exit_code = self._run.id, 0
        self._keys_with_axis = {"_timestamp"}

    def mark_failed(self) -> None:
        self._exit_code = 1

    def destroy_logger_context(self) -> None:
        if self._run is not None and not self._is_users_run:
            self._run.finish(exit_code=self._exit_code)
        self._run = None
        super().destroy_logger_context()

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not self._accepts(kind, batch_idx):
            return
        if kind == "metric":
            self._log_on_axis({identifier: float(item)}, f"{identifier}_step", step)
        elif kind == "param":
            self._run.config.update(redact_params({identifier: item}), allow_val_change=True)
        else:
            path = save_item(item, identifier, kind, Path(self._run.dir))
            for file in filter(Path.is_file, [path, *path.rglob("*")]):  # W&B uploads only what it is told of.
                self._run.save(glob.escape(str(file)), base_path=self._run.dir, policy="end")
            if kind in ("figure", "image") and path.suffix == ".png":
                self._run.log({identifier: import_extra("wandb", "wandb").Image(str(path))})

    def log_metrics(self, metrics: Metrics) -> None:
        values = {**metrics.values, "_timestamp": metrics.timestamp_ms / 1e3}
        self._log_on_axis(values, "gpu_step" if metrics.axis == "time" else metrics.axis, metrics.step)

    def _log_on_axis(self, values: dict[str, float], axis: str, step: int | None) -> None:
        """Steps go to an axis of their own, so that batches and epochs can be logged side by side."""
        if step is not None:
            for key in values.keys() - self._keys_with_axis:
                self._run.define_metric(key, step_metric=axis)
                self._keys_with_axis.add(key)
            values[axis] = step
        self._run.log(values)
