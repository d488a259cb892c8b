"""Follows dcgm-exporter's series through time, and tells its updates from the scrapes that repeat them."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from itwin_profile.backends.base import EXPORTER_PERIOD_S, Device, Reading, Status
from itwin_profile.backends.dcgm.labels import UUID_LABELS, GPUPlacement, SeriesFilter
from itwin_profile.backends.dcgm.prometheus import (
    Prometheus,
    PrometheusError,
    QueryRefusedError,
    Series,
    TooManySamplesError,
    matches_any,
)
from itwin_profile.common.units import mean

_Fields = dict[str, float]
_Scrape = dict[GPUPlacement, _Fields]

_POWER_METRIC = "DCGM_FI_DEV_POWER_USAGE"
# metric: (field, factor to our unit)
_METRICS = {
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("energy", 1e-3),
    _POWER_METRIC: ("power", 1.0),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": ("engine activity", 100.0),
    "DCGM_FI_DEV_GPU_UTIL": ("utilization", 1.0),
    "DCGM_FI_DEV_FB_USED": ("memory", 1.0),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature", 1.0),
    "DCGM_FI_DEV_SM_CLOCK": ("clock", 1.0),
    "DCGM_FI_PROF_SM_ACTIVE": ("SM activity", 100.0),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": ("tensor activity", 100.0),
    "DCGM_FI_PROF_DRAM_ACTIVE": ("DRAM activity", 100.0),
}
_BLANK = 0x7FFFFFF0  # DCGM's marks for no value. A real counter can pass the first.
_BLANK_COUNTER = 2**47
_MAX_PAGE_S = 3600.0  # At a scrape a second, a third of the 11,000 points that Prometheus allows a series.
_MIN_PAGE_S = 5.0
_LATEST_ARRIVAL_S = 60.0  # A scrape is stored some time after the instant that it is stamped with.


class ExporterUpdate(NamedTuple):
    """One update of one physical GPU."""

    unix_time: float  # of the first scrape that had it
    place: GPUPlacement
    reading: Reading
    status: Status
    other_pods: tuple[str, ...] = ()  # unselected pods that have had the GPU at the same time

    def device(self) -> Device:
        place, shared = self.place, None
        if place.instance:
            shared = "a MIG instance has no power of its own, so this is the whole GPU's"
        elif self.other_pods:
            shared = f"the GPU is time-sliced, and the figures include the pod(s) {', '.join(self.other_pods)}"
        return Device(place.uuid, place.model, place.index, place.uuid, shared=shared)


class DCGMReader:
    """Yields each update from `since` on, once. With `by_pod`, a GPU that pods share comes out for each."""

    def __init__(self, prometheus: Prometheus, selection: SeriesFilter, since: float, by_pod: bool = False) -> None:
        self._prometheus, self._selection, self._by_pod = prometheus, selection, by_pod
        self._since = self._read_until = since
        self._page_s = _MAX_PAGE_S
        self._scraped_at: dict[tuple[str, str], float] = {}
        self._updates: dict[tuple[str, str], tuple[float, _Fields]] = {}
        self._places: set[GPUPlacement] = set()
        self._other_pods: dict[str, set[str]] = defaultdict(set)  # by UUID
        self._asks_by_metric = False

    def pages(self, until: float) -> Iterator[list[ExporterUpdate]]:
        """What is new up to `until`, oldest first. After a `PrometheusError`, the next call goes on from there."""
        start = max(min(self._scraped_at.values(), default=0.0), self._read_until - _LATEST_ARRIVAL_S, self._since)
        while start < until:
            end = min(start + self._page_s, until)
            try:
                scrapes = self._read(start, end)
            except TooManySamplesError:
                if end - start <= _MIN_PAGE_S:
                    raise
                self._page_s = (end - start) / 2
                continue
            start = self._read_until = end
            samples = [sample for gpu, own in scrapes.items() for sample in self._new_updates(gpu, own)]
            yield sorted(samples, key=lambda sample: (sample.unix_time, sample.place))

    def no_match(self) -> str | None:
        """What to say while nothing at all has matched."""
        if self._places:
            return None
        return f"Prometheus at {self._prometheus.url} has no dcgm-exporter series for {self._selection}"

    def doubts(self) -> list[str]:
        """Where the series that matched may not be the ones that were meant."""
        found = {place.pod for place in self._places}
        return [f"found no series for pod {pod!r}" for pod in self._selection.pods if found and pod not in found]

    def _refuse_namesakes(self) -> None:
        """Another team's pod of the same name is not ours, and nothing says which of them is."""
        for pod in self._selection.pods:
            if len(namespaces := sorted({place.namespace for place in self._places if place.pod == pod})) > 1:
                raise PrometheusError(
                    f"pod {pod!r} is in the namespaces {', '.join(namespaces)}; set namespace to choose one"
                )

    def _read(self, start: float, end: float) -> dict[tuple[str, str], dict[float, _Scrape]]:
        scrapes: dict[tuple[str, str], dict[float, _Scrape]] = defaultdict(lambda: defaultdict(dict))
        for matcher in self._selection.matchers():
            for labels, samples in self._series(matcher, start, end):
                if labels.get("__name__") not in _METRICS or not self._selection.accepts(labels):
                    continue
                place, (field, factor) = GPUPlacement.from_labels(labels), _METRICS[labels["__name__"]]
                self._places.add(place)
                own = scrapes[place.pod if self._by_pod else "", place.uuid]
                blank = _BLANK_COUNTER if field == "energy" else _BLANK
                for at, value in samples:
                    own[at].setdefault(place, {})[field] = value * factor if 0 <= value < blank else math.nan
        self._refuse_namesakes()
        if scrapes and (self._selection.pods or self._selection.namespace):
            self._find_other_pods(scrapes, start, end)
        return scrapes

    def _series(self, matcher: str, start: float, end: float) -> list[Series]:
        """All metrics in one query, unless the server refuses a regex on their name, as Google's does."""
        if not self._asks_by_metric:
            with suppress(QueryRefusedError):
                return self._prometheus.stored_samples([matches_any("__name__", _METRICS), matcher], start, end)
        series = [series for name in _METRICS for series in self._metric(name, matcher, start, end)]
        self._asks_by_metric = True
        return series

    def _metric(self, name: str, matcher: str, start: float, end: float) -> list[Series]:
        return self._prometheus.stored_samples([f'__name__="{name}"', matcher], start, end)

    def _find_other_pods(self, scrapes: dict[tuple[str, str], dict[float, _Scrape]], start: float, end: float) -> None:
        """A time-sliced GPU is listed under each of its pods in the same scrape, with its whole power."""
        times: dict[str, set[float]] = defaultdict(set)
        for (_, uuid), own in scrapes.items():
            times[uuid].update(own)
        for label in UUID_LABELS:
            for labels, samples in self._metric(_POWER_METRIC, matches_any(label, times), start, end):
                place = GPUPlacement.from_labels(labels)
                if (
                    place.pod
                    and not self._selection.accepts(labels)
                    and any(at in times[place.uuid] for at, _ in samples)
                ):
                    self._other_pods[place.uuid].add(place.pod)

    def _new_updates(self, gpu: tuple[str, str], scrapes: dict[float, _Scrape]) -> Iterator[ExporterUpdate]:
        times = sorted(at for at in scrapes if at > self._scraped_at.get(gpu, 0.0))
        for at in times:
            fields, last = _whole_gpu(scrapes[at]), self._updates.get(gpu)
            is_newest = at == times[-1] and time.time() - at < _LATEST_ARRIVAL_S
            if is_newest and last and fields.keys() < last[1].keys():
                break  # Remote storage receives a scrape in pieces. The next one shows that no more are coming.
            self._scraped_at[gpu] = at
            if last is None or _is_update(_known(fields), _known(last[1]), at - last[0]):
                self._updates[gpu] = (at, fields)
                yield _sample(at, min(scrapes[at]), fields)._replace(other_pods=tuple(sorted(self._other_pods[gpu[1]])))


def _known(fields: _Fields) -> _Fields:
    return {name: value for name, value in fields.items() if not math.isnan(value)}


def _is_update(fields: _Fields, last: _Fields, seconds: float) -> bool:
    """A GPU always draws power, so its counter moves with every update, unless the counter itself is stuck."""
    if "energy" in fields and "energy" in last:
        return fields["energy"] != last["energy"] or (fields != last and seconds >= 3 * EXPORTER_PERIOD_S)
    return fields != last or seconds >= 0.99 * EXPORTER_PERIOD_S


def _whole_gpu(scrape: _Scrape) -> _Fields:
    """MIG instances have their own memory and activity, and repeat the rest. Pods that share a GPU repeat it all."""
    instances = list({place.instance: fields for place, fields in scrape.items()}.values())
    if len(instances) == 1:
        return instances[0]
    whole = {}
    for name in {name for fields in instances for name in fields}:
        combine: Callable[[list[float]], float] = sum if name == "memory" else mean if "activity" in name else max
        whole[name] = combine([known[name] for known in map(_known, instances) if name in known] or [math.nan])
    return whole


def _sample(at: float, place: GPUPlacement, fields: _Fields) -> ExporterUpdate:
    known = _known(fields)
    # Engine activity is the mean since the last update. GPU_UTIL looks at a second or less.
    reading = Reading(known.get("energy"), known.get("power"), known.get("engine activity", known.get("utilization")))
    reading.problems = dict.fromkeys(sorted(fields.keys() - known.keys()), "the exporter's value is NaN or blank")
    for sensor, value in (("power", reading.power_W), ("utilization", reading.utilization_percent)):
        if value is None:
            reading.problems.setdefault(sensor, "the exporter does not serve it")
    status = Status(
        average_power_W=known.get("power"),
        memory_used_MiB=known.get("memory"),
        temperature_C=known.get("temperature"),
        sm_clock_MHz=known.get("clock"),
        sm_activity_percent=known.get("SM activity"),
        tensor_activity_percent=known.get("tensor activity"),
        dram_activity_percent=known.get("DRAM activity"),
    )
    return ExporterUpdate(at, place, reading, status)
