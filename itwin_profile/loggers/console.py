"""Logs to the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from itwin_profile.common.redaction import redact_params
from itwin_profile.loggers.base import DEFAULT_SAVEDIR, Logger, subfolder
from itwin_profile.loggers.entries import Metrics
from itwin_profile.loggers.files import save_item
from itwin_profile.recording.layout import new_id


class ConsoleLogger(Logger):
    """Prints metrics and parameters, and saves other items in a new folder below `savedir`/simple-logger."""

    takes_job_totals = True

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(subfolder(savedir, "simple-logger"), log_freq, log_on_workers)

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        super().create_logger_context(rank)
        self.run_id = new_id()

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
            self._print(f"{identifier}={float(item):.6g}", step)
        elif kind == "param":
            self._print(" ".join(f"{name}={value}" for name, value in redact_params({identifier: item}).items()), step)
        else:
            path = save_item(item, identifier, kind, self.savedir / str(self.run_id))
            self._print(f"{identifier} saved to {path}", step)

    def log_metrics(self, metrics: Metrics) -> None:
        self._print(" ".join(f"{key}={value:.6g}" for key, value in metrics.values.items()), metrics.step)

    def _print(self, text: str, step: int | None) -> None:
        where = self._place.replace("-", " ") + ("" if step is None else f", step {step}")
        print(f"[{where}] {text}\n", end="", flush=True)  # One write, so that ranks do not interleave.
