"""Logs metrics to a CSV file per rank."""

import csv
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from itwin_profile.common.files import publishing
from itwin_profile.common.text import for_spreadsheet
from itwin_profile.loggers.base import ALL_RANKS, DEFAULT_SAVEDIR, Logger
from itwin_profile.loggers.entries import Metrics


class CSVLogger(Logger):
    """Appends to `savedir`/rank-<n>/metrics.csv, with a column per metric. Other kinds of item are dropped.

    Samples go to a folder of their own, gpu-rank-<n>, so that each file has one writer. The Lightning callback
    uses it beside Lightning's own `CSVLogger`, and `loggers` does not export it.
    """

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] = ALL_RANKS,
    ) -> None:
        super().__init__(savedir, log_freq, log_on_workers)
        self._columns: list[str] = []

    @property
    def path(self) -> Path:
        return self.savedir / f"{'gpu-' if self.in_sampler else ''}rank-{self.worker_rank}" / "metrics.csv"

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        super().create_logger_context(rank)
        self._columns = []
        if self.path.exists():
            with self.path.open(newline="", encoding="utf-8") as file:
                self._columns = next(csv.reader(file), [])

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if self._accepts(kind, batch_idx) and kind == "metric":
            self._append({"step": step, "unix_time": round(time.time(), 3), for_spreadsheet(identifier): float(item)})

    def log_metrics(self, metrics: Metrics) -> None:
        counter = "epoch" if metrics.axis == "epoch" else "step"
        phase = metrics.phase and for_spreadsheet(metrics.phase)
        place = {counter: metrics.step, "unix_time": metrics.timestamp_ms / 1e3, "phase": phase}
        self._append({**place, **metrics.values})

    def _append(self, row: dict[str, Any]) -> None:
        if news := [key for key in row if key not in self._columns]:
            self._widen([*self._columns, *news])
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _widen(self, columns: list[str]) -> None:
        """Rewrite the file aside, so that a reader or a crash never sees half of it."""
        with publishing(self.path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            if self.path.exists():
                with self.path.open(newline="", encoding="utf-8") as earlier:
                    writer.writerows(csv.DictReader(earlier))
        self._columns = columns
