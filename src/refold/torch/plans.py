"""The plan of a call, without running it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from refold.errors import Error
from refold.plan import Plan
from refold.torch import internals

_stopping = ContextVar("stopping", default=False)


class Planned(BaseException):
    """Carries a plan out of a model that is not to run, past any handler of the model's own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def stops_at_the_plan() -> bool:
    """Whether a step that is about to run must raise `Planned` instead."""
    return _stopping.get()


def plan(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan that `model(*args, **kwargs)` and its backward pass would follow now.

    `model` is what `prepare` or `train_step` returned, or `torch.compile` with backend="refold" and
    fullgraph=True. It is not run. Raises BudgetError, and other errors of Refold's, unwrapped.
    """
    token = _stopping.set(True)
    try:
        with unwrapping():
            model(*args, **kwargs)
    except Planned as planned:
        return planned.plan
    finally:
        _stopping.reset(token)
    raise Error(
        "the model ran without reaching a graph of Refold's; pass it through refold.torch.prepare, "
        'or pass what torch.compile(model, backend="refold", fullgraph=True) returned'
    )


@contextmanager
def unwrapping() -> Iterator[None]:
    """Takes Refold's errors out of Dynamo's."""
    try:
        yield
    except internals.BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, Error):
            raise failure.inner_exception from None
        raise
