"""SM, tensor-core and DRAM activity from NVML's GPU performance monitoring (GPM)."""

import math
import time
from typing import Any

_METRIC_IDS = (2, 5, 10)  # SM, tensor, DRAM
_MIN_WINDOW_S = 0.1  # NVML wants its two samples further apart than this.


class ActivityMeter:
    """Each `read` gives the mean activity since the one before."""

    def __init__(self, nvml: Any, board: Any, mig_instance: Any = None) -> None:
        if not nvml.nvmlGpmQueryDeviceSupport(board).isSupportedDevice:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        self._nvml, self._board = nvml, board
        self._instance_id = nvml.nvmlDeviceGetGpuInstanceId(mig_instance) if mig_instance else None
        self._older, self._newer = nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()
        self._sampled_at: float | None = None

    def read(self) -> list[float | None]:
        nothing: list[float | None] = [None] * len(_METRIC_IDS)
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
        query.version, query.numMetrics = self._nvml.NVML_GPM_METRICS_GET_VERSION, len(_METRIC_IDS)
        query.sample1, query.sample2 = self._older, self._newer
        for metric, metric_id in zip(query.metrics, _METRIC_IDS, strict=False):
            metric.metricId = metric_id
        self._nvml.nvmlGpmMetricsGet(query)
        answers = query.metrics[: len(_METRIC_IDS)]
        return [each.value if each.nvmlReturn == 0 and math.isfinite(each.value) else None for each in answers]
