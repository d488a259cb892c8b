"""An epoch's figures over all ranks: means by sample, and the user's torchmetrics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from itwin_profile.common.log import warn_once
from itwin_profile.errors import ConfigError, import_extra
from itwin_profile.trainer.parts import Part, classes_in, parse_part
from itwin_profile.trainer.strategies import SingleProcessStrategy
from itwin_profile.trainer.targets import call, is_target, parameters_of, without_arguments

_MAX_VALUES = 100  # of one metric, such as a score for each class. Each is a chart of its own.
_SHORT_NAMES = {"mse": "meansquarederror", "mae": "meanabsoluteerror", "f1": "f1score", "r2": "r2score"}


class Means:
    """Means by sample. The sums stay on the GPU, since reading one back would wait for its queue."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._samples: dict[str, int] = {}

    def add(self, name: str, mean: Any, samples: int) -> None:
        samples = samples or 1
        if name not in self._sums:
            self._sums[name] = torch.zeros((), dtype=torch.float64, device=getattr(mean, "device", "cpu"))
        mean = mean.detach() if getattr(mean, "requires_grad", False) else mean
        self._sums[name] = self._sums[name].add(mean, alpha=samples)
        self._samples[name] = self._samples.get(name, 0) + samples

    def over_ranks(self, strategy: SingleProcessStrategy) -> dict[str, float]:
        names = strategy.broadcast_obj(sorted(self._sums))  # Another rank's share may be empty.
        own = [*(float(self._sums.get(name, 0)) for name in names), *(self._samples.get(name, 0) for name in names)]
        totals = strategy.sum_over_ranks(own)
        return {name: totals[number] / totals[len(names) + number] for number, name in enumerate(names)}


def parse_metrics(given: Any) -> dict[str, Part]:
    """From a mapping or a list of names, `_target_` entries, torchmetrics or functions."""
    if given is None:
        return {}
    if not hasattr(given, "items") or is_target(given):
        listed = given if isinstance(given, list | tuple) else [given]
        parts = [(each, _parse_metric(f"metrics.{number}", each)) for number, each in enumerate(listed)]
        given = {each if isinstance(each, str) else _short_name(part): part for each, part in parts}
        if len(given) < len(listed):
            raise ConfigError("metrics lists one kind twice; make it a mapping, with a name for each")
    if "loss" in given:
        raise ConfigError("metrics cannot have one called 'loss', which is the trainer's own")
    return {str(name): _parse_metric(f"metrics.{name}", value) for name, value in given.items()}


def _parse_metric(key: str, value: Any) -> Part:
    if not isinstance(value, str) or "." in value:
        return parse_part(key, value, {})  # type: ignore[return-value]
    torchmetrics = import_extra("torchmetrics", "torch")
    modules = (torchmetrics.regression, torchmetrics.classification)
    names = {name: kind for module in modules for name, kind in classes_in(module, torchmetrics.Metric).items()}
    name = value.lower().replace("_", "")
    return names[str(parse_part(key, _SHORT_NAMES.get(name, name), names))]


def _short_name(part: Part) -> str:
    named = without_arguments(part)
    return str(getattr(named, "__name__", type(named).__name__))


class MetricSet:
    """The user's metrics, for one pass over a dataset at a time."""

    def __init__(self, parts: Mapping[str, Part], strategy: SingleProcessStrategy) -> None:
        self._parts, self._strategy = parts, strategy
        self._metrics: dict[str, Any] = {}
        self._means = Means()
        self._columns: int | None = None  # of the predictions, once this pass has had some
        self.is_unread = bool(parts)

    def update(self, predictions: Any, targets: Any) -> None:
        if not self._parts or predictions is None or targets is None:
            return
        if isinstance(predictions, torch.Tensor) and predictions.is_floating_point():
            predictions = predictions.detach().to(torch.promote_types(predictions.dtype, torch.float32))
        self._columns = predictions.shape[1] if getattr(predictions, "ndim", 0) > 1 else 1
        for name, metric in self._built().items():
            if hasattr(metric, "compute"):
                metric.update(predictions, targets)
            else:
                self._means.add(name, metric(predictions, targets), len(targets))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a batch that does not count."""
        parts, self._parts = self._parts, {}
        try:
            yield
        finally:
            self._parts = parts

    def compute(self) -> dict[str, float]:
        """Over all ranks, which must all call it."""
        if not self._parts:
            return {}
        self._columns = self._strategy.broadcast_obj(self._columns)  # Another rank's share may be empty.
        if self._columns is None:
            return {}
        values = self._means.over_ranks(self._strategy)
        for name, metric in self._built().items():
            if hasattr(metric, "compute"):
                values.update(_numbers_in(name, metric.compute()))
        self.is_unread = False
        return values

    def begin_pass(self) -> None:
        self._means, self._columns = Means(), None
        for metric in self._metrics.values():
            if hasattr(metric, "compute"):
                metric.reset()

    def _built(self) -> dict[str, Any]:
        self._metrics = self._metrics or {name: self._build(name, part) for name, part in self._parts.items()}
        return self._metrics

    def _build(self, name: str, part: Any) -> Any:
        """A class that is told no task or number of classes gets those that the predictions show."""
        kind = without_arguments(part)
        if isinstance(kind, type):
            given, taken = getattr(part, "keywords", {}), parameters_of(kind).by_name
            shown: dict[str, Any] = {"task": "binary"}
            if self._columns != 1:
                shown = {"task": "multiclass", "num_classes": self._columns}
            arguments = {key: value for key, value in shown.items() if key in taken and key not in given}
            part = call(part, f"metrics.{name}", **arguments)
        return part.to(self._strategy.device()) if isinstance(part, nn.Module) else part


def _numbers_in(name: str, result: Any) -> dict[str, float]:
    if isinstance(result, Mapping | list | tuple):
        parts = result.items() if isinstance(result, Mapping) else enumerate(result)
        return {key: number for part, value in parts for key, number in _numbers_in(f"{name}_{part}", value).items()}
    numbers = torch.as_tensor(result).flatten().double().tolist()
    if len(numbers) > _MAX_VALUES:
        warn_once(f"the metric {name} has over {_MAX_VALUES} values, and is not logged")
        return {}
    return {name: numbers[0]} if len(numbers) == 1 else {f"{name}_{index}": each for index, each in enumerate(numbers)}


def as_metrics(result: Any, stage: str) -> Mapping[str, Any]:
    """What an evaluation's step has returned. One number is its loss, as for `train_step`."""
    if isinstance(result, Mapping):
        return result
    if isinstance(result, int | float) or (torch.is_tensor(result) and result.numel() == 1):
        return {"loss": result}
    raise ConfigError(f"{stage}_step must return its loss or a dict of numbers, not {type(result).__name__}")
