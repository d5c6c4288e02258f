"""Lists of metrics, and following the best value of one."""

import math
import warnings
from typing import Any

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.compat.messages import require_one_of
from refold.mx.metric import CompositeEvalMetric, EvalMetric


def flattened(metrics: Any) -> list[Any]:
    if isinstance(metrics, CompositeEvalMetric):
        metrics = metrics.metrics
    elif isinstance(metrics, EvalMetric):
        return [metrics]
    elif not isinstance(metrics, list | tuple | None):
        raise InvalidValue(f"a metric must be an mx.metric.EvalMetric, not {metrics!r}")
    return [each for metric in metrics or () for each in flattened(metric)]


def described(metrics: list[Any]) -> str:
    return ", ".join(
        f"{name}: {value:.4f}" for each in metrics for name, value in each.get_name_value()
    )


class Record:
    """The best value so far. In mode "auto", accuracy and F1 should rise, and all else fall."""

    def __init__(self, metric: Any, mode: str) -> None:
        if not isinstance(metric, EvalMetric) or isinstance(metric, CompositeEvalMetric):
            raise InvalidValue(
                "monitor must be one of the estimator's train_metrics or val_metrics, "
                f"not {metric!r}"
            )
        require_one_of(mode, ("auto", "min", "max"), "mode", InvalidValue)
        should_rise = any(word in metric.name.lower() for word in ("acc", "f1"))
        self._metric = metric
        self._sign = 1 if mode == "max" or (mode == "auto" and should_rise) else -1
        self.restart()

    def restart(self, baseline: float | None = None) -> None:
        self.best = -self._sign * math.inf if baseline is None else baseline

    def is_beaten(self, margin: float = 0) -> bool | None:
        """Returns whether the metric beats the best value by `margin`, and if so records it.
        Returns None if the metric has no value yet."""
        name, value = self._metric.get()
        if math.isnan(value):
            warnings.warn(f"nothing has updated the metric {name!r}", RuntimeWarning, stacklevel=2)
            return None
        if is_better := bool(self._sign * (value - self.best) > margin):
            self.best = value
        return is_better
