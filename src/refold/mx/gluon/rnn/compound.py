"""Cells made of other cells, and the dropout between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from refold.mx import ndarray, symbol
from refold.mx.base import numeric_types
from refold.mx.compat.exceptions import FailedCheck, Unimplemented
from refold.mx.gluon.rnn.base import HybridRecurrentCell, RecurrentCell, States, Stepped
from refold.mx.ndarray.conversion import on_classic_arrays
from refold.mx.recurrent.sequences import (
    arranged,
    as_steps,
    backwards,
    is_merged,
    masked,
    namespace_of,
)


class _Compound(RecurrentCell):
    """A cell made of child cells, whose states it lists one after the other."""

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return [info for cell in self._children.values() for info in cell.state_info(batch_size)]

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any
    ) -> States:
        self._require_unmodified()
        kwargs |= {"batch_size": batch_size, "func": func}
        return [state for cell in self._children.values() for state in cell.begin_state(**kwargs)]

    def _shares(self, states: States) -> Iterator[tuple[Any, States]]:
        """Pairs each child with its own states."""
        if len(states) != (count := len(self.state_info())):
            raise FailedCheck(f"{self.name or 'the cell'} has {count} states, not {len(states)}")
        rest = list(states)
        for cell in self._children.values():
            count = len(cell.state_info())
            own, rest = rest[:count], rest[count:]
            yield cell, own


class SequentialRNNCell(_Compound):
    """A stack of cells, each reading the output of the one before."""

    def add(self, cell: RecurrentCell) -> None:
        self.register_child(cell)

    def _expect(self, features: int) -> None:
        if len(self):
            self[0]._expect(features)

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, index: int) -> Any:
        return list(self._children.values())[index]

    def forward(self, inputs: Any, states: States) -> Stepped:
        self._counter += 1
        following = []
        for cell, own in self._shares(states):
            if isinstance(cell, BidirectionalCell):
                raise FailedCheck("a stack with a BidirectionalCell can only be unrolled")
            inputs, own = cell(inputs, own)
            following += own
        return inputs, following

    @on_classic_arrays
    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Stepped:
        self.reset()
        following = []
        for cell, own in self._shares(self._first_states(begin_state, inputs, layout)):
            inputs, own = cell.unroll(length, inputs, own, layout, None, valid_length)
            following += own
        return arranged(inputs, length, layout, merge_outputs), following


class HybridSequentialRNNCell(SequentialRNNCell, HybridRecurrentCell):
    """A stack that can be the child of a `HybridBlock`."""

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Stepped:
        return self.forward(inputs, states)


class BidirectionalCell(_Compound, HybridRecurrentCell):
    """Joins the outputs of a cell that reads forwards and one that reads backwards."""

    def __init__(
        self, l_cell: RecurrentCell, r_cell: RecurrentCell, output_prefix: str = "bi_"
    ) -> None:
        super().__init__(prefix="")
        self._output_prefix = output_prefix
        self.register_child(l_cell, "l_cell")
        self.register_child(r_cell, "r_cell")

    def __repr__(self) -> str:
        return "{}(forward={l_cell}, backward={r_cell})".format(
            type(self).__name__, **self._children
        )

    def forward(self, inputs: Any, states: States) -> Stepped:
        raise Unimplemented("a BidirectionalCell cannot take single steps; use unroll")

    @on_classic_arrays
    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Stepped:
        self.reset()
        steps = as_steps(inputs, length, layout)
        (left, ahead), (right, back) = self._shares(self._first_states(begin_state, steps, layout))
        first, ahead = left.unroll(length, steps, ahead, layout, merge_outputs, valid_length)
        turned = backwards(steps, valid_length)
        second, back = right.unroll(length, turned, back, layout, False, valid_length)
        second = arranged(backwards(second, valid_length), length, layout, is_merged(first))
        concat, prefix = namespace_of(steps).concat, self._output_prefix
        if is_merged(first):
            return concat(first, second, dim=2, name=f"{prefix}out"), ahead + back
        pairs = enumerate(zip(first, second, strict=True))
        return [concat(*pair, dim=1, name=f"{prefix}t{time}") for time, pair in pairs], ahead + back


class DropoutCell(HybridRecurrentCell):
    """Drops inputs, between the layers of a stack."""

    def __init__(
        self, rate: float, axes: Any = (), prefix: str | None = None, params: Any = None
    ) -> None:
        if not isinstance(rate, numeric_types):
            raise FailedCheck(f"rate must be a number, not {rate!r}")
        super().__init__(prefix, params)
        self._rate, self._axes = rate, axes

    def _alias(self) -> str:
        return "dropout"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rate={self._rate}, axes={self._axes})"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return []

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Stepped:
        if self._rate > 0:
            inputs = F.Dropout(inputs, p=self._rate, axes=self._axes, name=f"t{self._counter}_fwd")
        return inputs, states

    @on_classic_arrays
    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Stepped:
        if not is_merged(inputs := arranged(inputs, length, layout, merge_outputs)):
            return super().unroll(length, inputs, begin_state, layout)
        self.reset()
        return self.hybrid_forward(namespace_of(inputs), inputs, begin_state or [])


class ModifierCell(HybridRecurrentCell):
    """Changes what `base_cell` does, and has its states and parameters."""

    def __init__(self, base_cell: RecurrentCell) -> None:
        base_cell._require_unmodified()
        super().__init__(prefix=base_cell.prefix + self._alias())
        self.base_cell, base_cell._modified = base_cell, True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_cell})"

    @property
    def params(self) -> Any:
        return self.base_cell.params

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        return self.base_cell.state_info(batch_size)

    @contextmanager
    def _unmodified(self) -> Iterator[RecurrentCell]:
        self.base_cell._modified = False
        try:
            yield self.base_cell
        finally:
            self.base_cell._modified = True

    def begin_state(self, func: Any = None, **kwargs: Any) -> States:  # type: ignore[override]
        """Returns the first states: symbols, unless there is a `batch_size`."""
        self._require_unmodified()
        func = func or (ndarray.zeros if kwargs.get("batch_size") else symbol.zeros)
        with self._unmodified() as cell:
            return cell.begin_state(func=func, **kwargs)


class ZoneoutCell(ModifierCell):
    """In training, each output or state keeps its last value with the given probability."""

    def __init__(
        self, base_cell: RecurrentCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0
    ) -> None:
        if isinstance(base_cell, BidirectionalCell):
            raise FailedCheck("zoneout needs single steps; put it inside the BidirectionalCell")
        super().__init__(base_cell)
        self.zoneout_outputs, self.zoneout_states = zoneout_outputs, zoneout_states

    def _alias(self) -> str:
        return "zoneout"

    def __repr__(self) -> str:
        chances = f"p_out={self.zoneout_outputs}, p_state={self.zoneout_states}"
        return f"{type(self).__name__}({chances}, {self.base_cell})"

    def reset(self) -> None:
        super().reset()
        self._prev_output: Any = None

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Stepped:
        def sometimes(old: Any, new: Any, chance: float) -> Any:
            return F.where(F.Dropout(F.ones_like(new), p=chance), new, old) if chance else new

        output, following = self.base_cell(inputs, states)
        before = F.zeros_like(output) if self._prev_output is None else self._prev_output
        self._prev_output = sometimes(before, output, self.zoneout_outputs)
        pairs = zip(states, following, strict=True)
        return self._prev_output, [sometimes(*pair, self.zoneout_states) for pair in pairs]


class ResidualCell(ModifierCell):
    """Adds the input to the output."""

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Stepped:
        output, states = self.base_cell(inputs, states)
        return F.elemwise_add(output, inputs, name=f"t{self._counter}_fwd"), states

    @on_classic_arrays
    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Stepped:
        self.reset()
        with self._unmodified() as cell:
            outputs, states = cell.unroll(
                length, inputs, begin_state, layout, merge_outputs, valid_length
            )
        inputs = arranged(inputs, length, layout, is_merged(outputs))
        inputs, add = (
            masked(inputs, length, layout, valid_length),
            namespace_of(inputs).elemwise_add,
        )
        return add(outputs, inputs) if is_merged(outputs) else [*map(add, outputs, inputs)], states
