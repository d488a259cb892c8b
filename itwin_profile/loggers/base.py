"""The interface of a logger, which is itwinai's."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from itwin_profile.common.paths import checked_path
from itwin_profile.errors import ConfigError, did_you_mean
from itwin_profile.loggers.entries import Metrics

DEFAULT_SAVEDIR = "mllogs"
DEFAULT_EXPERIMENT = "unnamed-experiment"
ALL_RANKS = -1
FILE_KINDS = ("text", "dict", "figure", "image", "artifact", "torch", "model")


class Logger(ABC):
    """A destination for metrics and other items. A subclass needs only `log`.

    The sampler opens a copy of its own, so keep resources out of `__init__`. `log_on_workers` is one global
    rank, a list of them, -1 for all, or None for rank 0's own items and every rank's samples.
    `log_freq` filters only calls that carry a `batch_idx`: "epoch" drops
    them, "batch" keeps them, and a number keeps its multiples.
    """

    supported_kinds: tuple[str, ...] = ("metric", "param", *FILE_KINDS)
    log_freq: int | str = "epoch"
    log_on_workers: int | Sequence[int] = 0
    worker_rank: int = 0
    is_initialized: bool = False
    in_sampler: bool = False  # True on the copy that receives the samples
    stays_in_trainer: bool = False  # True keeps it out of the sampler, so that this very object gets them
    takes_metric_prefix: bool = True
    samples_all_ranks: bool = False  # True gives it every rank's samples, whatever `log_on_workers` says
    takes_job_totals: bool = False  # True has one more copy opened when a job of several ranks has ended
    is_for_job: bool = False  # True on that copy

    def __init__(
        self,
        savedir: str | Path = DEFAULT_SAVEDIR,
        log_freq: int | str = "epoch",
        log_on_workers: int | Sequence[int] | None = 0,
        experiment_id: str | None = None,
        run_id: str | None = None,
    ) -> None:
        log_freq = int(log_freq) if isinstance(log_freq, str) and log_freq.isdecimal() else log_freq
        log_freq = log_freq.lower() if isinstance(log_freq, str) else log_freq
        if log_freq not in ("epoch", "batch") and not (type(log_freq) is int and log_freq > 0):
            raise ConfigError(f"log_freq must be 'epoch', 'batch' or a positive integer, not {log_freq!r}")
        if log_on_workers is None:
            log_on_workers, self.samples_all_ranks = 0, True
        ranks = log_on_workers if isinstance(log_on_workers, Sequence) else [log_on_workers]
        if log_on_workers != ALL_RANKS and not all(type(rank) is int and rank >= 0 for rank in ranks):
            raise ConfigError(f"log_on_workers must be a rank, a list of ranks, or -1 for all, not {log_on_workers!r}")
        self.savedir = Path(checked_path("savedir", savedir))
        self.log_freq = log_freq
        self.log_on_workers = log_on_workers
        self.experiment_id = experiment_id
        self._run_id = run_id

    @property
    def run_id(self) -> str | None:
        return getattr(self, "_run_id", None)

    @run_id.setter
    def run_id(self, run_id: str | None) -> None:
        self._run_id = run_id

    @abstractmethod
    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Log `item`, of one of `supported_kinds`, under the name `identifier`."""

    def log_metrics(self, metrics: Metrics) -> None:
        """Receive one sample. Override this to get its values together, with their timestamp."""
        for key, value in metrics.values.items():
            self.log(item=value, identifier=key, kind="metric", step=metrics.step)

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> Any:
        self.worker_rank, self.is_initialized = rank, True

    def destroy_logger_context(self) -> None:
        self.is_initialized = False

    def save_hyperparameters(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            self.log(value, name, kind="param")

    @contextmanager
    def start_logging(self, rank: int = 0) -> Iterator["Logger"]:
        self.create_logger_context(rank=rank)
        try:
            yield self
        except BaseException:
            self.mark_failed()
            raise
        finally:
            self.destroy_logger_context()

    def mark_failed(self) -> None:  # noqa: B027 - optional
        """Called before `destroy_logger_context` when the logged work raised."""

    def should_log(self, batch_idx: int | None = None) -> bool:
        is_sampled = self.in_sampler and self.samples_all_ranks
        if not (is_sampled or selects_rank(self.log_on_workers, self.worker_rank)):
            return False
        if batch_idx is None or self.log_freq == "batch":
            return True
        return isinstance(self.log_freq, int) and batch_idx % self.log_freq == 0

    @property
    def _place(self) -> str:
        """Whose items this copy gets, as in a folder's name."""
        return "job" if self.is_for_job else f"rank-{self.worker_rank}"

    def _accepts(self, kind: str, batch_idx: int | None = None) -> bool:
        """The checks with which the built-in loggers begin `log`."""
        if not self.is_initialized:
            raise RuntimeError(f"{type(self).__name__} is not open: use `with logger.start_logging():`")
        if kind not in self.supported_kinds:
            raise ConfigError(f"'{kind}' is not a kind of item. {did_you_mean(kind, self.supported_kinds)}")
        return self.should_log(batch_idx)


def subfolder(savedir: str | Path | None, name: str) -> Path:
    return Path(checked_path("savedir", savedir or DEFAULT_SAVEDIR), name)


def selects_rank(log_on_workers: int | Sequence[int], rank: int) -> bool:
    return log_on_workers in (ALL_RANKS, rank) if isinstance(log_on_workers, int) else rank in log_on_workers
