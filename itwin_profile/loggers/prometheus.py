"""Serves each rank's latest readings for Prometheus to scrape."""

import errno
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from itwin_profile.errors import ConfigError, ProfileError, import_extra
from itwin_profile.loggers.base import ALL_RANKS, Logger
from itwin_profile.loggers.entries import Metrics
from itwin_profile.notices import say
from itwin_profile.ranks import discover_rank
from itwin_profile.units import BYTES_PER_MIB

_PREFIX = "itwin_profile_"
_PORTS_TO_TRY = 64
_USUAL_PAUSES, _SHORTEST_LIFE_S, _FIRST_LIFE_S = 3, 10.0, 90.0

# our key: (name, factor to the base unit, meaning)
_SERIES = {
    "gpu_power_W": ("gpu_power_watts", 1, "Power of the rank's GPUs, as the mean of the last interval."),
    "gpu_energy_J": ("gpu_energy_joules_total", 1, "Energy that the rank's GPUs have used."),
    "gpu_utilization_percent": ("gpu_utilization_ratio", 0.01, "Share of the last interval in which a kernel ran."),
    "gpu_memory_used_MiB": ("gpu_memory_used_bytes", BYTES_PER_MIB, "Memory in use on the rank's GPUs."),
    "gpu_temperature_C": ("gpu_temperature_celsius", 1, "Mean temperature of the rank's GPUs."),
    "gpu_sm_clock_MHz": ("gpu_sm_clock_hertz", 1e6, "Mean SM clock of the rank's GPUs."),
    "gpu_throttled": ("gpu_throttled_ratio", 1, "Share of the last interval in which the GPUs were throttled."),
    "gpu_sm_activity_percent": ("gpu_sm_activity_ratio", 0.01, "Share of the SMs that were active."),
    "gpu_tensor_activity_percent": ("gpu_tensor_activity_ratio", 0.01, "Activity of the tensor cores."),
    "gpu_dram_activity_percent": ("gpu_dram_activity_ratio", 0.01, "Share of the memory bandwidth in use."),
    "cpu_utilization_percent": ("cpu_utilization_ratio", 0.01, "CPU use of the trainer and its children; 1 is a core."),
    "host_memory_used_MiB": ("host_memory_used_bytes", BYTES_PER_MIB, "Memory of the trainer and its children."),
    "cpu_energy_J": ("cpu_energy_joules_total", 1, "Energy that the node's CPU packages have used."),
}


class _Latest(NamedTuple):
    value: float
    unix_time: float
    life_s: float  # A sensor that has fallen silent drops out, so that its last value is not scraped for ever.


class PrometheusLogger(Logger):
    """Serves http://`host`:`port`/metrics from each rank's sampler. A rank adds its local rank to `port`.

    Only samples are served: what the trainer logs itself is left to the other loggers.
    """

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
                    say(f"port {own_port} is taken, so rank {self.worker_rank} serves its metrics on {port}")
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
            latest[key] = _Latest(metrics.values[key], at, max(life_s, _SHORTEST_LIFE_S))
        self._latest, self._phase = latest, metrics.phase

    def collect(self) -> Iterator[Any]:
        latest, phase, now = self._latest, self._phase, time.time()
        for key, (name, factor, meaning) in _SERIES.items():
            if key in latest and (name.endswith("_total") or now - latest[key].unix_time < latest[key].life_s):
                yield self._family(name, meaning, latest[key].value * factor)
        if phase is not None:
            yield self._family("phase_info", "The phase that the rank is in.", 1, phase=phase)
        if gpu_times := [each.unix_time for key, each in latest.items() if key.startswith("gpu_")]:
            yield self._family("gpu_reading_timestamp_seconds", "When the GPUs were last read.", max(gpu_times))

    def _family(self, name: str, meaning: str, value: float, **labels: str) -> Any:
        core = import_extra("prometheus_client.core", "prometheus")
        kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
        labels = {**self._labels, **labels}
        family = kind(_PREFIX + name, meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family
