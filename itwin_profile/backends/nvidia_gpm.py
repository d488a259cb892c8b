"""SM, tensor-core and DRAM activity, and a MIG instance's utilisation, from NVML's GPU performance monitoring (GPM)."""

import math
import time
from collections.abc import Sequence
from typing import Any

_ACTIVITY_METRICS = (2, 5, 10)  # SM, tensor, DRAM
_BUSY_METRIC = 1
_BUSY_WINDOW_S = 0.2  # about that of a whole card's utilisation
_MIN_WINDOW_S = 0.1  # NVML wants its two samples further apart than this.


class ActivityMeter:
    """Each `read` gives the mean activity since the one before."""

    def __init__(
        self, nvml: Any, board: Any, mig_instance: Any = None, metrics: Sequence[int] = _ACTIVITY_METRICS
    ) -> None:
        if not nvml.nvmlGpmQueryDeviceSupport(board).isSupportedDevice:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        self._nvml, self._board, self._metrics = nvml, board, metrics
        self._instance_id = nvml.nvmlDeviceGetGpuInstanceId(mig_instance) if mig_instance else None
        self._older, self._newer = nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()
        self._sampled_at: float | None = None

    def read(self) -> list[float | None]:
        nothing: list[float | None] = [None] * len(self._metrics)
        if self._sampled_at is not None and time.monotonic() - self._sampled_at <= _MIN_WINDOW_S:
            return nothing
        if self._instance_id is None:
            self._nvml.nvmlGpmSampleGet(self._board, self._older)
        else:
            self._nvml.nvmlGpmMigSampleGet(self._board, self._instance_id, self._older)
        self._older, self._newer = self._newer, self._older
        is_first, self._sampled_at = self._sampled_at is None, time.monotonic()
        return nothing if is_first else self._compare()

    def close(self) -> None:
        self._nvml.nvmlGpmSampleFree(self._older)
        self._nvml.nvmlGpmSampleFree(self._newer)

    def _compare(self) -> list[float | None]:
        query = self._nvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = self._nvml.NVML_GPM_METRICS_GET_VERSION, len(self._metrics)
        query.sample1, query.sample2 = self._older, self._newer
        for metric, metric_id in zip(query.metrics, self._metrics, strict=False):
            metric.metricId = metric_id
        self._nvml.nvmlGpmMetricsGet(query)
        answers = query.metrics[: len(self._metrics)]
        return [answer.value if answer.nvmlReturn == 0 and math.isfinite(answer.value) else None for answer in answers]


class BusyMeter:
    """A MIG instance's utilisation, which NVML does not give. It behaves like a sensor that updates by itself."""

    def __init__(self, nvml: Any, board: Any, mig_instance: Any) -> None:
        self._meter = ActivityMeter(nvml, board, mig_instance, [_BUSY_METRIC])
        self._due = 0.0
        self._percent: float | None = None
        self._has_moved = False

    def read(self) -> float | None:
        """None until it has shown some work, since GPM's counters can stick at 0."""
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _BUSY_WINDOW_S
            (self._percent,) = self._meter.read()
            self._has_moved |= bool(self._percent)
        return self._percent if self._has_moved else None

    def close(self) -> None:
        self._meter.close()
