"""What all metrics share, and metrics made of other metrics or of functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.compat.messages import require_known
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.registry import Registry

Names = Sequence[str] | None


def check_label_shapes(
    labels: Any, preds: Any, wrap: bool = False, shape: bool = False
) -> tuple[Any, Any]:
    """Compares the lengths of labels and predictions or, with `shape`, their shapes. `wrap` puts a
    lone array in a list."""
    if wrap:
        labels, preds = ([x] if isinstance(x, NDArray) else x for x in (labels, preds))
    ours, theirs = (x.shape if shape else len(x) for x in (labels, preds))
    if ours != theirs:
        raise InvalidValue(f"the labels ({ours}) do not match the predictions ({theirs})")
    return labels, preds


def _chosen(arrays: Mapping[str, Any], names: Names, what: str) -> dict[str, Any]:
    require_known(names or (), arrays, what)
    return {name: arrays[name] for name in (arrays if names is None else names)}


class EvalMetric:
    """A running mean. A subclass writes `update`, which adds to `sum_metric` and `num_inst`.

    The local value restarts at `reset_local`, and the global one only at `reset`.
    """

    def __init__(
        self, name: Any, output_names: Names = None, label_names: Names = None, **kwargs: Any
    ) -> None:
        self.name: Any = str(name)
        self.output_names, self.label_names = output_names, label_names
        self._has_global_stats = kwargs.pop("has_global_stats", False)
        self._kwargs = kwargs
        self.reset()

    def __str__(self) -> str:
        return f"EvalMetric: {dict(self.get_name_value())}"

    def get_config(self) -> dict[str, Any]:
        """Returns what `create` needs to make another."""
        names = {"output_names": self.output_names, "label_names": self.label_names}
        return {**self._kwargs, "metric": type(self).__name__, "name": self.name, **names}

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """Calls `update` on the labels and outputs that the metric was told to watch."""
        labels, preds = self._watched(label, pred)
        self.update(list(labels.values()), list(preds.values()))

    def _watched(
        self, label: Mapping[str, Any], pred: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return _chosen(label, self.label_names, "label"), _chosen(pred, self.output_names, "output")

    def update(self, labels: Any, preds: Any) -> None:
        raise NotImplementedError

    def _add(self, total: Any, count: int) -> None:
        self.sum_metric += total
        self.num_inst += count
        self.global_sum_metric += total
        self.global_num_inst += count

    def _summary(self, total: Any, count: int) -> Any:
        return total / count

    def reset(self) -> None:
        self.sum_metric: Any = 0.0
        self.global_sum_metric: Any = 0.0
        self.num_inst = self.global_num_inst = 0

    def reset_local(self) -> None:
        if self._has_global_stats:
            self.sum_metric, self.num_inst = 0.0, 0
        else:  # a subclass may keep sums of its own, which only it can clear
            self.reset()

    def get(self) -> tuple[Any, Any]:
        """Returns the metric's name and its local value."""
        count = self.num_inst
        return self.name, self._summary(self.sum_metric, count) if count else math.nan

    def get_global(self) -> tuple[Any, Any]:
        if not self._has_global_stats:
            return self.get()
        count = self.global_num_inst
        return self.name, self._summary(self.global_sum_metric, count) if count else math.nan

    def get_name_value(self) -> list[tuple[str, Any]]:
        return _paired(*self.get())

    def get_global_name_value(self) -> list[tuple[str, Any]]:
        return _paired(*self.get_global())


def _paired(names: Any, values: Any) -> list[tuple[str, Any]]:
    lists = (x if isinstance(x, list) else [x] for x in (names, values))
    return list(zip(*lists, strict=False))


_METRICS = Registry(EvalMetric, "metric")
register, alias = _METRICS.register, _METRICS.alias


def create(metric: Any, *args: Any, **kwargs: Any) -> EvalMetric:
    """Makes a metric from a name, a function of (label, prediction), a metric, or a list of
    those."""
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric([create(member, *args, **kwargs) for member in metric])
    if callable(metric) and not isinstance(metric, EvalMetric):
        return CustomMetric(metric, *args, **kwargs)
    if isinstance(metric, Mapping):
        return create(**metric)
    return _METRICS.create(metric, *args, **kwargs)


@register
@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Several metrics, updated together."""

    def __init__(
        self,
        metrics: Sequence[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics = [create(metric) for metric in metrics or ()]
        super().__init__(name, output_names, label_names, has_global_stats=True)

    def add(self, metric: Any) -> None:
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> EvalMetric:
        return self.metrics[index]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metrics": [m.get_config() for m in self.metrics]}

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        for metric in self.metrics:
            metric.update_dict(*self._watched(label, pred))

    def update(self, labels: Any, preds: Any) -> None:
        for metric in self.metrics:
            metric.update(labels, preds)

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def reset_local(self) -> None:
        for metric in self.metrics:
            metric.reset_local()

    def get(self) -> tuple[Any, Any]:
        return _columns([pair for m in self.metrics for pair in m.get_name_value()])

    def get_global(self) -> tuple[Any, Any]:
        return _columns([pair for m in self.metrics for pair in m.get_global_name_value()])


def _columns(pairs: Sequence[tuple[str, Any]]) -> tuple[list[str], list[Any]]:
    return [name for name, _ in pairs], [value for _, value in pairs]


@register
class CustomMetric(EvalMetric):
    """A metric made from a function. `feval(label, prediction)` takes NumPy arrays, and gives a
    value or `(sum, count)`."""

    def __init__(
        self,
        feval: Callable[..., Any],
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        own = getattr(feval, "__name__", "custom")
        name = name or (f"custom({own})" if "<" in own else own)
        settings = {"feval": feval, "allow_extra_outputs": allow_extra_outputs}
        super().__init__(name, output_names, label_names, has_global_stats=True, **settings)
        self._feval, self._allow_extra_outputs = feval, allow_extra_outputs

    def update(self, labels: Any, preds: Any) -> None:
        if not self._allow_extra_outputs:
            labels, preds = check_label_shapes(labels, preds, wrap=True)
        for label, pred in zip(labels, preds, strict=False):
            result = self._feval(label.asnumpy(), pred.asnumpy())
            self._add(*(result if isinstance(result, tuple) else (result, 1)))
