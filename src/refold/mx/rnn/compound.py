"""Cells made of other cells."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from refold.mx import symbol as sym
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.recurrent.sequences import as_steps
from refold.mx.rnn.rnn_cell import BaseRNNCell, RNNParams, States, Stepped, arranged
from refold.mx.symbol.checkpoints import Params
from refold.mx.symbol.symbol import Symbol


class _Compound(BaseRNNCell):
    """A cell made of other cells, whose states it lists one after the other."""

    def __init__(self, *cells: BaseRNNCell, params: RNNParams | None = None) -> None:
        super().__init__("", params)
        self._cells: list[BaseRNNCell] = []
        for cell in cells:
            self._adopt(cell)

    def _adopt(self, cell: BaseRNNCell) -> None:
        self._cells.append(cell)
        self.params._params.update(cell.params._params)

    def reset(self) -> None:
        for cell in self._cells:
            cell.reset()

    @property
    def state_info(self) -> list[dict[str, Any]]:
        return [info for cell in self._cells for info in cell.state_info]

    def begin_state(self, func: Callable[..., Symbol] = sym.zeros, **kwargs: Any) -> States:
        return [state for cell in self._cells for state in cell.begin_state(func, **kwargs)]

    def _shares(self, states: States | None) -> Iterator[tuple[BaseRNNCell, Any]]:
        """Pairs each cell with its own states, or with None."""
        start = 0
        for cell in self._cells:
            stop = start + len(cell.state_info)
            yield cell, None if states is None else states[start:stop]
            start = stop

    def unpack_weights(self, args: Mapping[str, NDArray]) -> Params:
        for cell in self._cells:
            args = cell.unpack_weights(args)
        return dict(args)

    def pack_weights(self, args: Mapping[str, NDArray]) -> Params:
        for cell in self._cells:
            args = cell.pack_weights(args)
        return dict(args)


class SequentialRNNCell(_Compound):
    """A stack of cells, each reading the output of the one before."""

    def __init__(self, params: RNNParams | None = None) -> None:
        super().__init__(params=params)

    def add(self, cell: BaseRNNCell) -> None:
        self._adopt(cell)

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        following = []
        for cell, own in self._shares(states):
            inputs, own = cell(inputs, own)
            following += own
        return inputs, following

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> Stepped:
        following = []
        for cell, own in self._shares(begin_state):
            inputs, own = cell.unroll(length, inputs, own, layout)
            following += own
        return arranged(inputs, length, layout, merge_outputs), following


class BidirectionalCell(_Compound):
    """Joins the outputs of a cell that reads forwards and one that reads backwards."""

    def __init__(
        self,
        l_cell: BaseRNNCell,
        r_cell: BaseRNNCell,
        params: RNNParams | None = None,
        output_prefix: str = "bi_",
    ) -> None:
        super().__init__(l_cell, r_cell, params=params)
        self._output_prefix = output_prefix

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> tuple[Any, Any]:
        """Runs both directions. The final states are a list for each."""
        steps, outputs, states = as_steps(inputs, length, layout), [], []
        for (cell, own), direction in zip(self._shares(begin_state), (1, -1), strict=True):
            read, last = cell.unroll(length, steps[::direction], own, layout, merge_outputs=False)
            outputs.append(read[::direction])
            states.append(last)
        joined = [
            sym.Concat(*pair, dim=1, name=f"{self._output_prefix}t{i}")
            for i, pair in enumerate(zip(*outputs, strict=True))
        ]
        return arranged(joined, length, layout, merge_outputs), states


class DropoutCell(BaseRNNCell):
    """Drops inputs, between the layers of a stack."""

    def __init__(
        self, dropout: float, prefix: str = "dropout_", params: RNNParams | None = None
    ) -> None:
        super().__init__(prefix, params)
        self.dropout = dropout

    @property
    def state_info(self) -> list[dict[str, Any]]:
        return []

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        return sym.Dropout(inputs, p=self.dropout) if self.dropout > 0 else inputs, states

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> Stepped:
        inputs = arranged(inputs, length, layout, merge_outputs)
        if isinstance(inputs, Symbol):
            return self(inputs, [])
        return super().unroll(length, inputs, begin_state, layout)


class ModifierCell(_Compound):
    """Changes what `base_cell` does, and has its states and parameters."""

    def __init__(self, base_cell: BaseRNNCell) -> None:
        super().__init__(base_cell)
        self.base_cell = base_cell


class ResidualCell(ModifierCell):
    """Adds the input to the output."""

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        output, states = self.base_cell(inputs, states)
        return _plus_residual(output, inputs), states

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> Stepped:
        outputs, states = self.base_cell.unroll(length, inputs, begin_state, layout, merge_outputs)
        merged = isinstance(outputs, Symbol)
        inputs = arranged(inputs, length, layout, merged)
        return _plus_residual(outputs, inputs) if merged else list(
            map(_plus_residual, outputs, inputs)
        ), states


def _plus_residual(output: Symbol, inputs: Symbol) -> Any:
    return sym.elemwise_add(output, inputs, name=f"{output.name}_plus_residual")


class ZoneoutCell(ModifierCell):
    """In training, each output or state keeps its last value with the given probability."""

    def __init__(
        self, base_cell: BaseRNNCell, zoneout_outputs: float = 0.0, zoneout_states: float = 0.0
    ) -> None:
        super().__init__(base_cell)
        self.zoneout_outputs, self.zoneout_states = zoneout_outputs, zoneout_states
        self.prev_output: Symbol | None = None

    def reset(self) -> None:
        super().reset()
        self.prev_output = None

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        output, following = self.base_cell(inputs, states)
        before = sym.zeros_like(output) if self.prev_output is None else self.prev_output
        self.prev_output = _sometimes_kept(before, output, self.zoneout_outputs)
        pairs = zip(states, following, strict=True)
        return self.prev_output, [_sometimes_kept(*pair, self.zoneout_states) for pair in pairs]


def _sometimes_kept(old: Symbol, new: Symbol, chance: float) -> Any:
    return sym.where(sym.Dropout(sym.ones_like(new), p=chance), new, old) if chance else new
