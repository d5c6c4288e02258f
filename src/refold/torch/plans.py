"""How a step that is about to run stops, and hands over its plan instead."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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


@contextmanager
def stopping_at_the_plan() -> Iterator[None]:
    token = _stopping.set(True)
    try:
        yield
    finally:
        _stopping.reset(token)


@contextmanager
def unwrapping() -> Iterator[None]:
    """Takes Refold's errors out of Dynamo's."""
    try:
        yield
    except internals.BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, Error):
            raise failure.inner_exception from None
        raise
