"""Several loggers as one."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from itwin_profile.common.log import log_error, warn
from itwin_profile.common.redaction import describe
from itwin_profile.errors import ConfigError
from itwin_profile.loggers.base import ALL_RANKS, Logger

_TEXT_LOGGERS = ("loguru.", "structlog.")


class LoggersCollection(Logger):
    """Forwards each call to all of `loggers`. One that raises is reported once, and the others go on."""

    def __init__(self, loggers: Iterable[Logger]) -> None:
        super().__init__(log_freq="batch", log_on_workers=ALL_RANKS)
        self.loggers = list(loggers)
        self._reported: set[str] = set()
        types = [type(logger) for logger in self.loggers]
        for logger in self.loggers:
            if not callable(getattr(logger, "log", None)):
                raise ConfigError(f"loggers must hold loggers, not {logger!r}")
            if types.count(type(logger)) > 1:
                raise ConfigError(f"loggers holds more than one {type(logger).__name__}")

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        super().create_logger_context(rank)
        self._for_each(lambda logger: logger.create_logger_context(rank=rank, **kwargs))

    def destroy_logger_context(self) -> None:
        self._for_each(lambda logger: logger.destroy_logger_context())
        super().destroy_logger_context()

    def mark_failed(self) -> None:
        self._for_each(lambda logger: logger.mark_failed() if isinstance(logger, Logger) else None)

    def save_hyperparameters(self, params: Mapping[str, Any]) -> None:
        self._for_each(lambda logger: logger.save_hyperparameters(params))

    def log(
        self,
        item: Any,
        identifier: str,
        kind: str = "metric",
        step: int | None = None,
        batch_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if self._accepts(kind):
            self._for_each(
                lambda member: member.log(item, identifier, kind=kind, step=step, batch_idx=batch_idx, **kwargs)
            )

    def _for_each(self, call: Callable[[Logger], object]) -> None:
        for logger in self.loggers:
            try:
                call(logger)
            except Exception as error:
                log_error(f"{(name := type(logger).__name__)} failed", error)
                if name not in self._reported:
                    self._reported.add(name)
                    warn(f"{name} failed ({describe(error)}); the other loggers go on")


def members(logger: Any) -> Iterator[Any]:
    """The single loggers in a logger, a list, or a collection, ours or itwinai's."""
    inner = logger if isinstance(logger, list | tuple) else getattr(logger, "loggers", None)
    if isinstance(inner, list | tuple):
        for member in inner:
            yield from members(member)
    elif logger is not None and not is_text_logger(logger):
        yield logger


def is_text_logger(logger: Any) -> bool:
    """Many classes keep one of `logging` or loguru as their `logger`. Its `log` takes a level and a message."""
    return isinstance(logger, logging.Logger | logging.LoggerAdapter) or type(logger).__module__.startswith(
        _TEXT_LOGGERS
    )
