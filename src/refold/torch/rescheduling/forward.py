"""`prepare(model, kernels="torch")`: the backend, with `torch.compile`'s flags set for the user."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from refold.errors import Error
from refold.torch import internals
from refold.torch.plans import stops_at_the_plan, unwrapping
from refold.torch.preparation import Setting
from refold.torch.rescheduling.backend import backend


class RescheduledForward:
    """Stands in for a model's `forward`. Calls for which `passes_by` holds run in PyTorch."""

    def __init__(
        self, model: torch.nn.Module, setting: Setting, passes_by: Callable[[Any], bool]
    ) -> None:
        self._model, self._setting, self._passes_by = model, setting, passes_by
        self.replaced = vars(model).get("forward")  # the object's own, in front of its class's

    @property
    def __wrapped__(self) -> Any:
        """Trainers read its signature, to choose a data set's columns."""
        return self.replaced or type(self._model).forward.__get__(self._model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._passes_by(kwargs):
            return self.__wrapped__(*args, **kwargs)
        memory, own = self._setting.now().memory, self.replaced
        needs_one_graph = isinstance(memory, int) or stops_at_the_plan()

        def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """A plan names modules by their paths from `self`. Dynamo would take a bound method
            called `forward` for the object's own, which is this one."""
            return (
                own(*args, **kwargs)
                if own is not None
                else type(self).forward(self, *args, **kwargs)
            )

        compiled = torch.compile(
            call,
            backend=_backend_for(memory),
            fullgraph=needs_one_graph,
            dynamic=False if needs_one_graph else None,
        )
        try:
            with internals.patient_dynamo(), unwrapping():
                return compiled(self._model, *args, **kwargs)
        except internals.TorchDynamoException as error:
            raise Error(f"PyTorch cannot make one graph of this call: {error}") from error


@cache
def _backend_for(memory: str | int) -> Callable[..., Any]:
    """Dynamo compiles again for a backend that is another object."""
    return partial(backend, options={"memory": memory})
