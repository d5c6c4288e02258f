"""Emits a kernel as LLVM functions: one for each phase, which calls one for each loop nest."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

from refold.codegen.cpu.builder import POINTER, Closure, Function, Register
from refold.codegen.cpu.expressions import Point
from refold.codegen.cpu.extents import ListWhere, emit_list
from refold.codegen.cpu.reductions import emit_reductions
from refold.codegen.cpu.tiles import Multiply, emit_multiply
from refold.codegen.cpu.vectorize import MOST_JAMMED, Jam, Vectors, choose_jam, choose_vectors
from refold.codegen.loop_nest import Kernel, LoopNest, Loops, Phase, SerialLoop, Statement, Store
from refold.codegen.scalar import Apply, Load, MemRef, Reduction, Space, variables_of, walk
from refold.ir.dtypes import INT64, widened
from refold.ir.index import Guard, Index, Variable, unflatten
from refold.target import CpuTarget


def emit_phase(phase: Phase, kernel: Kernel, target: CpuTarget) -> Closure:
    """Emits a phase as a function of (arguments, chunk, thread)."""
    code = Function(POINTER, INT64, INT64)
    arguments, chunk, thread = code.parameters

    def base(buffer: MemRef) -> Register:
        position = buffer.at if buffer.space is Space.ARGUMENT else kernel.arguments
        start = code.load(code.element(arguments, code.number(position), POINTER), POINTER)
        if buffer.space is Space.PRIVATE:
            start += thread * code.number(kernel.private_bytes)
            return start + code.number(kernel.shared_bytes + buffer.at)
        return start if buffer.space is Space.ARGUMENT else start + code.number(buffer.at)

    counter = Variable("chunk", phase.chunks)
    point = Point(code, target, base, {counter: chunk}.__getitem__)
    place = unflatten(counter.index, tuple(variable.extent for variable in phase.grid))
    for variable, index in zip(phase.grid, place, strict=True):
        point = point.bind(variable, point.index(index))
    _emit_all(point, phase.body)
    return code.close()


def _emit_all(point: Point, statements: Sequence[Statement]) -> None:
    for statement in statements:
        with point.code.region():  # it may read what the one before it wrote
            match statement:
                case LoopNest():
                    _call_nest(point, statement)
                case Multiply():
                    emit_multiply(point, statement)
                case ListWhere():
                    emit_list(point, statement)
                case SerialLoop():
                    with _guarded_loops(point, statement.loops, statement.guards, {}) as inner:
                        # A new point, since what a branch has emitted is not there after it.
                        _emit_all(replace(inner), statement.body)


def _call_nest(caller: Point, nest: LoopNest) -> None:
    """Emits a loop nest as a function of its own, and a call to it.

    The function takes the buffers and the outer variables that it turns out to use.
    """
    code = Function()
    arguments = []

    def passed(argument: Register) -> Register:
        arguments.append(argument)
        return code.add_parameter(argument.dtype)

    base = cache(lambda buffer: passed(caller.base(buffer)))
    outer = cache(lambda variable: passed(caller.bound[variable]))
    _emit_nest(Point(code, caller.target, base, outer), nest.build(), nest.ahead)
    caller.code.call_closure(caller.code.closure(code.close()), *arguments)


@contextmanager
def _guarded_loops(
    point: Point,
    loops: Sequence[Variable],
    guards: Sequence[Guard],
    steps: Mapping[Variable, int],
    along: Variable | None = None,
) -> Iterator[Point]:
    """Opens the loops, and gives the point inside them. The caller runs the loop `along` there.

    Each guard is tested at every level, as far as that level decides it. A load that is lifted out
    of the inner loops is then never one that only skipped points would have made.
    """
    code = point.code
    inside = set(loops) if along is None else {*loops, along}
    with ExitStack() as stack:
        if tests := _decided(guards, inside):
            stack.enter_context(code.when(point.holds(tests)))
            stack.enter_context(code.region())
        for loop in loops:
            at = stack.enter_context(code.loop(0, loop.extent, steps.get(loop, 1)))
            point = point.bind(loop, at)
            inside.remove(loop)
            if tests := _decided([g for g in guards if loop in g.at.variables], inside):
                stack.enter_context(code.when(point.holds(tests)))
                point = point.bind(loop, code.pinned(at))
        yield point


def _decided(guards: Sequence[Guard], inside: set[Variable]) -> list[Guard]:
    """Relaxes each guard to a test that some value of the variables `inside` could satisfy it."""
    tests = []
    for at, bound in guards:
        rest = Index({a: n for a, n in at.terms.items() if a.variables & inside})
        tests.append(Guard(at - rest + rest.high, bound + rest.high - rest.low))
    return [test for test in tests if not test.always]


def _emit_nest(point: Point, nest: Loops, ahead: int) -> None:
    """Emits a nest's loops and stores, vectorized and unrolled as `vectorize` chooses."""
    vectors = choose_vectors(nest, point.target)
    if vectors and vectors.stored_along:
        steps = dict.fromkeys((vectors.along, vectors.stored_along), vectors.lanes)
        with _guarded_loops(point, nest.loops, nest.guards, steps) as inner:
            _emit_square(inner, nest.stores, vectors)
        return
    jam = choose_jam(nest, vectors)
    if jam and vectors:
        most = min(MOST_JAMMED // jam.copies, 2) * point.target.lanes(nest.stores[0].buffer.dtype)
        vectors = vectors._replace(lanes=min(vectors.lanes, most))
    along = vectors.along if vectors else None
    loops = [loop for loop in nest.loops if loop is not along]
    steps = {} if jam is None else {jam.loop: jam.copies}
    with _guarded_loops(point, loops, nest.guards, steps, along) as outer:
        for branch, own in _unswitched(outer, nest, along):
            for inner in _vector_points(branch, own, vectors) if vectors else [branch]:
                if ahead and inner.count > 1:
                    _prefetch(inner, own, ahead)
                _emit_stores(inner, own.stores, jam)


def _unswitched(point: Point, nest: Loops, along: Variable | None) -> Iterator[tuple[Point, Loops]]:
    """Runs the caller's vector loop. If that only stores a choice which a mask makes for the whole
    row, there is a loop for each branch, so that a row pays only for its own."""
    store, choice = nest.stores[0], nest.stores[0].value
    is_choice = len(nest.stores) == 1 and isinstance(choice, Apply) and choice.function == "select"
    mask, *branches = choice.operands if is_choice else [choice]
    if not branches or along is None or not isinstance(mask, Load) or along in variables_of(mask):
        yield point, nest
        return
    holds = point.value(mask)
    for test, value in zip((holds, holds.combine("xor", True)), branches, strict=True):
        with point.code.when(test):
            yield point, replace(nest, stores=(replace(store, value=value),))


def _vector_points(point: Point, nest: Loops, vectors: Vectors) -> Iterator[Point]:
    """Emits the vectorized loop, and yields a point for each version of its body."""
    code, along, lanes = point.code, vectors.along, vectors.lanes
    limits = [guard for guard in nest.guards if along in guard.at.variables]
    if not limits:
        yield from point.vectors(along, lanes, [store.value for store in nest.stores])
        return
    stop = code.number(along.extent)
    for at, bound in limits:
        stop = code.intrinsic("smin", stop, point.index((at - along.index) * -1 + bound))
    vector_stop = stop - stop.combine("urem", lanes)
    with code.loop(0, vector_stop, lanes) as first:
        yield point.bind(along, first, lanes)
    with code.loop(vector_stop, stop) as single:
        yield point.bind(along, single)


def _prefetch(point: Point, nest: Loops, ahead: int) -> None:
    """Prefetches what the nest will load `ahead` iterations of its outermost loop later."""
    for x in walk(store.value for store in nest.stores):
        if isinstance(x, Load) and point.stride(x.offset) == 1 and x.offset.stride(nest.loops[0]):
            point.code.prefetch(point.shift(nest.loops[0], ahead).address(x.buffer, x.offset))


def _emit_stores(point: Point, stores: Sequence[Store], jam: Jam | None) -> None:
    places = point.copies(jam)
    values: Iterable[Register] = (point.value(store.value) for store in stores)
    if reductions := [store.value for store in stores if isinstance(store.value, Reduction)]:
        values = emit_reductions(point, reductions, jam)
    elif any(store.buffer.space is Space.ARGUMENT for store in stores):
        values = list(values)  # it may be an input's memory, so read everything first
    for (place, store), value in zip(itertools.product(places, stores), values, strict=True):
        _emit_store(place, store, point.code.splat(value, point.lanes))


def _emit_store(point: Point, store: Store, value: Register) -> None:
    code = point.code
    if point.count > 1 and point.stride(store.offset) != 1:
        for lane, single in enumerate(point.each_lane()):
            _emit_store(single, store, code.shuffle(value, value, [lane]))
        return
    at = point.address(store.buffer, store.offset)
    if store.adds:
        wide, before = widened(value.dtype), code.load(at, value.dtype, point.count, stable=False)
        terms = [point.apply("cast", [term], wide) for term in (before, value)]
        value = point.apply("cast", [point.apply("add", terms, wide)], value.dtype)
    code.store(at, value, point.count)


def _emit_square(point: Point, stores: Sequence[Store], vectors: Vectors) -> None:
    """Computes a square of elements along one loop, and stores it transposed along another."""
    code = point.code
    along, lanes, stored_along = vectors
    assert stored_along
    wide = point.bind(along, point.bound[along], lanes)
    lines = [wide.shift(stored_along, row) for row in range(lanes)]
    rows = [[line.value(store.value) for store in stores] for line in lines]
    for number, store in enumerate(stores):
        columns = _transposed([code.splat(row[number], lanes) for row in rows])
        for lane, column in enumerate(columns):
            code.store(point.shift(along, lane).address(store.buffer, store.offset), column)


def _transposed(rows: list[Register]) -> list[Register]:
    """Transposes a square of vectors, by swapping off-diagonal blocks of size 1, 2, 4 and so on."""
    code = rows[0].code
    size = len(rows)
    block = 1
    while block < size:
        low = [size + lane - block if lane & block else lane for lane in range(size)]
        high = [size + lane if lane & block else lane + block for lane in range(size)]
        rows = [
            code.shuffle(rows[i & ~block], rows[i | block], high if i & block else low)
            for i in range(size)
        ]
        block *= 2
    return rows
