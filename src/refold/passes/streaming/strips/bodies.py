"""Builds the graph of one trip of a sweep.

Every trip runs the same graph, so the first and the last also compute rows beyond the ends of the
picture. Those hold junk. Whatever takes from several rows first replaces them: a window with its
padding, and a sum with zeros. So only true borders are padded, and each row counts once.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from refold.ir.contractions import ConvDataGradient, Convolution
from refold.ir.dtypes import INT32, index_type, widened
from refold.ir.elementwise import Copy, cast, clip, select
from refold.ir.graph import Graph, Kind, Origin, Stage, Value, origin_scope, parameter
from refold.ir.indexing import Gather, Scatter
from refold.ir.loop import Strips
from refold.ir.types import TensorType, replaced
from refold.ir.views import (
    Broadcast,
    Concat,
    Iota,
    Pad,
    Reshape,
    Slice,
    StoredConcat,
    Transpose,
    broadcast,
    full_like,
    iota,
    pad,
    reshape,
    slice_axis,
)
from refold.ir.windows import Col2Im, Unfold, Window
from refold.passes.simplify import simplify
from refold.passes.streaming.loops import slice_of_iota
from refold.passes.streaming.strips.lags import NEARBY, Lags, Stream
from refold.passes.streaming.strips.margins import Rows, span_of
from refold.passes.streaming.strips.pictures import Cut, Map, Part, Work


class Body:
    """The body of a sweep whose strips take `height` rows of the picture.

    Its parameters are the `inputs`, the number of the trip, and the histories. The maps in
    `repeated` were made by an earlier sweep too.
    """

    def __init__(self, lags: Lags, height: int, repeated: set[Map]) -> None:
        self._lags, self._height = lags, height
        self.inputs: list[tuple[Part, Strips | None]] = []
        self._parameters: dict[tuple[Part, Rows | None], Value] = {}
        self._trip = parameter("trip", TensorType((1, 1, 1), INT32))
        self._built: dict[tuple[Part, Rows, float | None], Value] = {}
        self._wholes: dict[Value, Value] = {}
        self._recent: dict[Stream, Value] = {}  # its history and its strip
        self._histories: dict[Value, Value] = {}  # each parameter, with its next value
        self._repeats = False
        for stream in lags:
            self._repeats = stream.map in repeated or stream is not lags.streams[stream.map][0]
            self._add(stream)
        results = [self._result(each, shift) for each, shift in lags.results.items()]
        self.results = [
            self._strips(each.part, Rows(shift, shift)) for each, shift in lags.results.items()
        ]
        self.histories = len(self._histories)
        parameters = *self._parameters.values(), self._trip, *self._histories
        self.graph = simplify(Graph(parameters, (*results, *self._histories.values())))

    def _step(self, cut: Cut) -> int:
        step = self._height * cut.rate
        assert step.denominator == 1, "the height must be a multiple of the sweep's unit"
        return int(step)

    def _count(self, cut: Cut, rows: Rows) -> int:
        return self._step(cut) + rows.stop - rows.start

    def _strips(self, part: Part, rows: Rows) -> Strips | None:
        return part.cut and Strips(rows.start, self._step(part.cut), part.cut.slicing.extent)

    def _flat_type(self, part: Part, count: int) -> TensorType:
        assert part.cut
        return TensorType(
            replaced(part.cut.slicing.flat_shape(part.value.shape), 1, count), part.value.dtype
        )

    def _add(self, stream: Stream) -> None:
        part, origin = stream.map.part, stream.map.work.node.origin
        made = self._recent[stream] = self._make(stream.map.work, stream.rows)
        if not (part.cut and stream.history):
            return
        cut, step, kept = part.cut, self._step(part.cut), stream.history
        history = parameter(origin.name, self._flat_type(part, kept))
        with origin_scope(origin):
            earlier = _apart(
                reshape(history, cut.slicing.slice_shape(part.value.shape, kept)), part
            )
            axis = _axis_apart(part)
            # It is the history's only reader, so the next history can follow at once.
            recent = self._recent[stream] = StoredConcat(axis)(earlier, _apart(made, part))
            last = slice_axis(recent, axis, step, None)
            self._histories[history] = Copy()(reshape(last, history.shape))

    def _result(self, each: Map, shift: int) -> Value:
        part = each.part
        with origin_scope(each.work.node.origin):
            if part.cut is None:
                return cast(self._recent[self._lags.streams[each][0]], widened(part.value.dtype))
            strip = self._rows(part, Rows(shift, shift))
            return reshape(strip, self._flat_type(part, self._step(part.cut)).shape)

    def _whole(self, value: Value) -> Value:
        if value not in self._wholes:
            node = value.node
            if node.op.kind is Kind.VIEW:
                inputs = list(map(self._whole, node.inputs))
                with origin_scope(node.origin):
                    (self._wholes[value],) = node.again(inputs)
            else:
                self._wholes[value] = self._given(Part(value, None), None, value.type)
        return self._wholes[value]

    def _given(self, part: Part, rows: Rows | None, type: TensorType) -> Value:
        if (part, rows) not in self._parameters:
            self._parameters[part, rows] = parameter(part.value.node.origin.name, type)
            self.inputs.append((part, rows and self._strips(part, rows)))
        return self._parameters[part, rows]

    def _rows(self, part: Part, rows: Rows, beyond: float | None = None) -> Value:
        """Some rows of a value. Those beyond its ends hold `beyond`, or else junk."""
        if part.cut is None:
            return self._whole(part.value)
        if (key := (part, rows, beyond)) not in self._built:
            made, maker = self._lags.made(part), self._lags.pictures.maker(part)
            if self._lags.pictures.map_of(part):
                maker = None
            origin = part.value.node.origin
            with origin_scope(origin if made or maker else Origin(origin.name)):
                if maker and (beyond is None or _shows_the_same_rows(maker)):
                    found = self._make(maker, rows, beyond)
                elif beyond is not None and (made or maker or beyond != 0):
                    found = self._rows(part, rows)
                    found = select(self._inside(part, rows), found, full_like(found, beyond))
                elif made:
                    found = self._of_stream(self._lags.serving(made, rows), rows)
                else:
                    found = self._of_whole(part, rows)
            self._built[key] = found
        return self._built[key]

    def _of_stream(self, stream: Stream, rows: Rows) -> Value:
        part, recent = stream.map.part, self._recent[stream]
        if not stream.history:
            return self._cut(_apart(recent, part), part, stream.shift, rows)
        found = self._cut(recent, part, stream.shift - stream.history, rows)
        # A copy lets a long history go, where it would stay until a reader at the trip's end.
        return Copy()(found) if stream.history > NEARBY else found

    def _of_whole(self, part: Part, rows: Rows) -> Value:
        assert part.cut
        given = next(
            x for x in self._lags.given[part] if x.start <= rows.start and rows.stop <= x.stop
        )
        count = self._count(part.cut, given)
        flat = self._given(part, given, self._flat_type(part, count))
        shown = reshape(flat, part.cut.slicing.slice_shape(part.value.shape, count))
        return self._cut(_apart(shown, part), part, given.start, rows)

    def _cut(self, x: Value, part: Part, first: int, rows: Rows) -> Value:
        """Takes some rows of `x`, which begins at row `first` and has its rows `_apart`."""
        assert part.cut
        start, count = rows.start - first, self._count(part.cut, rows)
        found = slice_axis(x, _axis_apart(part), start, start + count)
        return reshape(found, part.cut.slicing.slice_shape(part.value.shape, count))

    def _first_row(self, cut: Cut, rows: Rows) -> Value:
        """Where the rows begin in the whole value, on this trip."""
        dtype = index_type(4 * (cut.slicing.extent + abs(rows.start) + self._step(cut)))
        return cast(self._trip, dtype) * self._step(cut) + rows.start

    def _positions(self, cut: Cut, rows: Rows) -> Value:
        """The number of each row in the whole value, as [1, rows, 1]."""
        first = self._first_row(cut, rows)
        return first + iota((1, self._count(cut, rows), 1), first.dtype)

    def _inside(self, part: Part, rows: Rows) -> Value:
        """For each element of some rows, whether the value has that row."""
        assert part.cut
        slicing, at = part.cut.slicing, self._positions(part.cut, rows)
        shape = slicing.slice_shape(part.value.shape, at.size)
        inside = broadcast(
            (at >= 0) & (at < slicing.extent), (shape[slicing.axis] // at.size, at.size, 1)
        )
        return broadcast(
            reshape(inside, replaced((1,) * len(shape), slicing.axis, inside.size)), shape
        )

    def _make(self, work: Work, rows: Rows, beyond: float | None = None) -> Value:
        """Runs a node on some rows. A view passes `beyond` on to its input."""
        node, y, count = work.node, work.node.outputs[0], self._count(work.cut, rows)
        shape = y.shape if work.passage.sums else work.cut.slicing.slice_shape(y.shape, count)
        reads = [(part, reach.read_by(rows)) for part, reach in work.inputs()]

        def read(at: int, beyond: float | None = None) -> Value:
            return self._rows(*reads[at], beyond)

        repeats = (
            self._repeats and node.op.kind is not Kind.VIEW and node.origin.stage is Stage.FORWARD
        )
        with origin_scope(node.origin._replace(recomputed=repeats)):
            if isinstance(node.op, Iota):
                return reshape(
                    slice_of_iota(y, work.cut.slicing, self._positions(work.cut, rows)), shape
                )
            if isinstance(node.op, Reshape):
                return _regrouped(read(0, beyond), work, rows, reads[0][1], shape)
            if work.passage.crosses:
                return self._across(work, rows, reads, read)
            if work.passage.sums:
                # Junk in a window is real rows or padding, so zeros in the other factor suffice.
                is_safe = [_is_unfolded(x) for x in node.inputs]
                is_safe = [safe and not all(is_safe) for safe in is_safe]
                return node.op(*[read(at, None if safe else 0) for at, safe in enumerate(is_safe)])
            inputs = [read(at, beyond) for at in range(len(reads))]
            return node.op.resized(node, shape)(*inputs)

    def _across(
        self, work: Work, rows: Rows, reads: list[tuple[Part, Rows]], read: Callable[..., Value]
    ) -> Value:
        """Runs a node that moves elements from one row to another."""
        op, count, axis = work.node.op, self._count(work.cut, rows), work.cut.slicing.axis
        part, source = reads[0]
        match op:
            case ConvDataGradient():
                window = _window_back(op.window, 2, rows.start, count, source.start)
                back = replace(op, window=window, pixels=replaced(op.pixels, 0, count))
                return back(read(0, 0), read(1))
            case Col2Im():
                window = _window_back(op.window, axis, rows.start, count, source.start)
                return Col2Im(window, replaced(op.shape, axis, count))(read(0, 0))
            case Convolution():
                return replace(op, window=_padded(op.window, 2, 0, 0))(read(0, 0), read(1, 0))
            case Unfold():
                return replace(op, window=_padded(op.window, axis - 1, 0, 0))(read(0, op.value))
            case Slice():
                return slice_axis(read(0), axis, 0, None, op.step if op.count > 1 else 1)
            case Pad():
                spread = pad(read(0, op.value), axis, 0, op.gap, op.value, op.gap)
                start = rows.start - op.before - source.start * (op.gap + 1)
                return slice_axis(spread, axis, start, start + count)
            case Concat():
                found = read(0)
                for at in range(1, len(reads)):
                    found = select(self._inside(*reads[at]), read(at), found)
                return found
            case Gather():
                assert part.cut
                return op(read(0), self._local(read(1), part.cut, source))
        assert isinstance(op, Scatter)
        # Rows that go elsewhere land on a spare one at either end.
        places = clip(self._local(read(1), work.cut, rows), -1, count) + 1
        return slice_axis(Scatter(axis, count + 2)(read(0, 0), places), axis, 1, count + 1)

    def _local(self, indices: Value, cut: Cut, rows: Rows) -> Value:
        """Counts indices into a whole value from the first of some rows."""
        first = reshape(cast(self._first_row(cut, rows), indices.dtype), ())
        return clip(indices, 0, cut.slicing.extent - 1) - first


def _axis_apart(part: Part) -> int:
    assert part.cut
    axis, extent, _ = part.cut.slicing
    return axis + (part.value.shape[axis] > extent)


def _apart(x: Value, part: Part) -> Value:
    """Gives the rows of a strip an axis of their own, if they share one with the batch."""
    assert part.cut
    axis, extent, _ = part.cut.slicing
    if (outer := part.value.shape[axis] // extent) == 1:
        return x
    return reshape(x, (*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]))


def _shows_the_same_rows(work: Work) -> bool:
    is_view = isinstance(work.node.op, Transpose | Reshape | Broadcast)
    return is_view and all(part.cut for part, _ in work.inputs())


def _is_unfolded(x: Value) -> bool:
    while isinstance(x.op, Transpose | Reshape | Broadcast):
        x = x.node.inputs[0]
    return isinstance(x.op, Unfold) and math.isfinite(x.op.value)


def _regrouped(x: Value, work: Work, rows: Rows, source: Rows, shape: tuple[int, ...]) -> Value:
    """Reshapes a strip, whose rows may be longer than those of the result."""
    if x.size == math.prod(shape):
        return reshape(x, shape)
    ((part, _),) = work.inputs()
    assert part.cut
    outer, _, given = part.cut.slicing.flat_shape(part.value.shape)
    _, _, wanted = work.cut.slicing.flat_shape(work.node.outputs[0].shape)
    unit = math.gcd(given, wanted)
    start = (rows.start * wanted - source.start * given) // unit
    pieces = reshape(x, (outer, x.size // (outer * unit), unit))
    return reshape(slice_axis(pieces, 1, start, start + math.prod(shape) // (outer * unit)), shape)


def _padded(window: Window, axis: int, before: int, after: int) -> Window:
    at = window.axes.index(axis)
    return replace(
        window, before=replaced(window.before, at, before), after=replaced(window.after, at, after)
    )


def _window_back(window: Window, axis: int, start: int, count: int, first: int) -> Window:
    """The window of a transposed node that gives `count` rows from `start`, from the windows that
    begin with number `first`."""
    at = window.axes.index(axis)
    stride, before = window.stride[at], start + window.before[at] - first * window.stride[at]
    last = (before + count - 1) // stride * stride
    return _padded(window, axis, before, max(last + span_of(window, axis) - before - count, 0))
