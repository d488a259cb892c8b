"""Serves each rank's latest readings for Prometheus to scrape."""

import errno
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from itwin_profile.common.log import warn
from itwin_profile.common.ranks import discover_rank
from itwin_profile.common.text import encodable
from itwin_profile.common.units import BYTES_PER_MIB
from itwin_profile.errors import ConfigError, ProfileError, import_extra
from itwin_profile.loggers.base import ALL_RANKS, Logger
from itwin_profile.loggers.entries import Metrics
from itwin_profile.recording.metrics import METRICS, Metric

_PREFIX = "itwin_profile_"
_PORTS_TO_TRY = 64
_USUAL_PAUSES = 3
_MIN_LIFE_S = 10.0
_FIRST_LIFE_S = 90.0

# our unit: (Prometheus's base unit, the factor to it). Any other unit is served as it is.
_BASE_UNITS = {
    "W": ("watts", 1),
    "J": ("joules_total", 1),
    "percent": ("ratio", 0.01),
    "MiB": ("bytes", BYTES_PER_MIB),
    "C": ("celsius", 1),
    "MHz": ("hertz", 1e6),
    "throttle": ("ratio", 1),
}


def _series(metric: Metric) -> tuple[str, float, str]:
    unit, factor = _BASE_UNITS.get(metric.unit, (metric.unit, 1))
    return f"{str(metric.key).removesuffix(f'_{metric.unit}')}_{unit}", factor, metric.meaning


_SERIES = {metric.key: _series(metric) for metric in METRICS if metric.key}


class _Latest(NamedTuple):
    """A metric's newest value."""

    value: float
    unix_time: float
    life_s: float  # A sensor that has fallen silent drops out, so that its last value is not scraped for ever.


class PrometheusLogger(Logger):
    """Serves http://`host`:`port`/metrics from each rank's sampler. A rank adds its local rank to `port`.

    Only samples are served: what the trainer logs itself is left to the other loggers.
    """

    takes_metric_prefix = False  # Its series have names of their own.

    def __init__(
        self, port: int = 9450, host: str = "127.0.0.1", log_on_workers: int | Sequence[int] = ALL_RANKS
    ) -> None:
        super().__init__(log_on_workers=log_on_workers)
        if type(port) is not int or not 0 < port <= 65535:
            raise ConfigError(f"port must be a number from 1 to 65535, not {port!r}")
        if not isinstance(host, str) or not host:
            raise ConfigError(f"host must be an address such as 127.0.0.1 or 0.0.0.0, not {host!r}")
        import_extra("prometheus_client", "prometheus")
        self.port, self.host = port, host
        self._server: Any = None
        self._readings: _Readings | None = None

    def create_logger_context(self, rank: int = 0, **kwargs: Any) -> None:
        super().create_logger_context(rank)
        self._readings = _Readings({"job_id": kwargs.get("job_id") or "", "rank": str(rank)})

    def destroy_logger_context(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
        self._server = None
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
        self._accepts(kind, batch_idx)

    def log_metrics(self, metrics: Metrics) -> None:
        if metrics.axis == "time" and self._accepts("metric") and self._readings:
            self._readings.update(metrics)
            # With the first sample, so that the trainer's copy of this logger never takes a port.
            self._server = self._server or self._serve(self._readings)

    def _serve(self, readings: "_Readings") -> Any:
        client = import_extra("prometheus_client", "prometheus")
        registry = client.CollectorRegistry()
        registry.register(readings)
        own_port = self.port + discover_rank().local_rank
        for port in range(own_port, min(own_port + _PORTS_TO_TRY, 65536)):
            try:
                server, _ = client.start_http_server(port, self.host, registry)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                if port != own_port:
                    warn(f"port {own_port} is taken, so rank {self.worker_rank} serves its metrics on {port}")
                return server
        raise ProfileError(f"there is no free port from {own_port} on")


class _Readings:
    """A collector, as prometheus-client calls it. Scrapes come on other threads, so its state is replaced whole."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels
        self._latest: dict[str, _Latest] = {}
        self._phase: str | None = None

    def update(self, metrics: Metrics) -> None:
        at, latest = metrics.timestamp_ms / 1e3, dict(self._latest)
        for key in metrics.values.keys() & _SERIES.keys():
            life_s = _USUAL_PAUSES * (at - latest[key].unix_time) if key in latest else _FIRST_LIFE_S
            latest[key] = _Latest(metrics.values[key], at, max(life_s, _MIN_LIFE_S))
        self._latest, self._phase = latest, metrics.phase

    def collect(self) -> Iterator[Any]:
        latest, phase, now = self._latest, self._phase, time.time()
        for key, (name, factor, meaning) in _SERIES.items():
            if key in latest and (name.endswith("_total") or now - latest[key].unix_time < latest[key].life_s):
                yield self._family(name, meaning, latest[key].value * factor)
        if phase is not None:
            yield self._family("phase_info", "The phase that the rank is in.", 1, phase=encodable(phase))
        if gpu_times := [each.unix_time for key, each in latest.items() if key.startswith("gpu_")]:
            yield self._family("gpu_reading_timestamp_seconds", "When the GPUs were last read.", max(gpu_times))

    def _family(self, name: str, meaning: str, value: float, **labels: str) -> Any:
        core = import_extra("prometheus_client.core", "prometheus")
        kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        labels = {**self._labels, **labels}
        family = kind(_PREFIX + name, meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
