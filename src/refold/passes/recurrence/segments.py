"""Replaces each scan, and each gradient of one, by a loop over segments of its trips.

The forward loop notes the carried values before each segment, as a *checkpoint*. The backward loop
takes the segments from the last. It replays one from its checkpoint, to find the carried values of
each trip, and then goes back through those trips.
"""

import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Node, Origin, Value, current_origin, origin_scope
from refold.ir.loop import Loop
from refold.ir.recurrence import LoopGradient, Recurrence, Source, Use, by_source, by_use
from refold.ir.reductions import reduce_sum
from refold.ir.scanning import Stretch, Trip, loop_over
from refold.ir.types import divisors
from refold.ir.views import full, iota, reshape
from refold.passes.recurrence.kept import costly_values
from refold.passes.recurrence.products import MANY_ROWS, TripCompiler, products_with_weights
from refold.target import Target

MANY_TRIPS = 128  # each reads the weights, so that a segment's packing of them hardly counts
SEGMENT_SECONDS = 0.5e-3  # of forward work, beside which Python's time for a segment is small


class Checkpointing(NamedTuple):
    """What a forward loop keeps for its gradient, beside the checkpoints."""

    # The share of the segments that keep their costly values, so that their replay is only
    # elementwise work. The others compute those again.
    keeping: float = 1
    is_short: bool = False  # segments have the length that needs the least memory, however slow


KEEP_ALL, KEEP_HALF = Checkpointing(1), Checkpointing(0.5)
CHECKPOINTINGS = KEEP_ALL, KEEP_HALF, Checkpointing(0), Checkpointing(0, is_short=True)


class _Segments(NamedTuple):
    """Consecutive segments that are alike."""

    size: int  # trips in each
    times: int
    keep: bool  # their costly values


class _Saved(NamedTuple):
    """What a forward loop leaves for the backward ones. The keys are values of its body."""

    layout: Sequence[_Segments]
    checkpoints: Mapping[Value, Value]
    kept: Mapping[Value, Value]
    origin: Origin


def segment_scans(
    graph: Graph, target: Target, checkpointing: Checkpointing, settle: Callable[[Graph], Graph]
) -> Graph:
    """`settle` takes the body of a scan through the passes that set the bits of its values."""
    scans: dict[tuple[Loop, tuple[Value, ...]], list[Node]] = {}
    for node in graph.nodes:
        loop = node.op.loop if isinstance(node.op, LoopGradient) else node.op
        if isinstance(loop, Loop) and loop.is_scan:
            scans.setdefault((loop, node.inputs[: len(loop.sliced)]), []).append(node)
    if not scans:
        return graph

    compiler, rewriters = TripCompiler(target, settle), {}
    for (loop, _), nodes in scans.items():
        gradients = [node.op.trip for node in nodes if isinstance(node.op, LoopGradient)]
        costly = costly_values(loop.body, loop.carried, gradients) if gradients else None
        may_repeat = all(x.origin.remat_hint is not False for x in (nodes[0], *loop.body.nodes))
        own = checkpointing if may_repeat else KEEP_ALL
        rewriters.update(dict.fromkeys(nodes, _ScanRewriter(loop, costly, own, compiler)))

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if (rewriter := rewriters.get(node)) is None:
            return None
        wanted = {at: y for at, y in enumerate(node.outputs) if graph.uses(y)}
        if isinstance(node.op, LoopGradient):
            made = rewriter.backward(node.op, inputs, wanted)
        else:
            made = rewriter.forward(inputs, wanted)
        return [
            reshape(made[at], y.shape) if at in made else y for at, y in enumerate(node.outputs)
        ]

    return graph.rewrite(visit)


@dataclass
class _ScanRewriter:
    """Builds the loops of one scan and of its gradients, in that order."""

    loop: Loop
    costly: list[Value] | None  # None if it has no gradient
    checkpointing: Checkpointing
    compiler: TripCompiler
    saved: _Saved | None = None

    def forward(self, inputs: Sequence[Value], wanted: Collection[int]) -> dict[int, Value]:
        """Returns the wanted outputs, by position."""
        scan = Recurrence.of(self.loop, inputs)
        layout, outputs = self._layout(scan), scan.sources(self.loop.body.results, self.loop.joined)
        sources = [outputs[at] for at in wanted]
        kept = [Source(Use.STACKED, x) for x in self.costly or ()]
        starts = [] if self.costly is None else [Source(Use.STACKED, x) for x in scan.first]

        def segment(part: Recurrence, keeps: bool) -> dict[Source, Value]:
            made = {x: full((0, *x.value.shape), 0, x.value.dtype) for x in kept}
            made |= self.compiler.forward(part, [*part.lasts, *sources, *(kept if keeps else ())])
            return made | {x: reshape(part.first[x.value], (1, *x.value.shape)) for x in starts}

        everything = [*sources, *kept, *starts]
        scan = scan.only_for([source.value for source in everything])
        made = _in_segments(scan, layout, everything, segment)
        checkpoints, stacks = ({x.value: made[x] for x in group} for group in (starts, kept))
        self.saved = _Saved(layout, checkpoints, stacks, current_origin())
        return {at: made[outputs[at]] for at in wanted}

    def backward(
        self, op: LoopGradient, inputs: Sequence[Value], wanted: Collection[int]
    ) -> dict[int, Value]:
        """Returns the wanted gradients, by position."""
        if self.saved is None:  # the graph has no forward loop
            self.forward(inputs[: len(self.loop.sliced)], ())
        assert self.saved is not None
        (layout, checkpoints, kept, origin), (forward, backward) = (
            self.saved,
            op.recurrences(inputs),
        )
        outputs = op.sources(backward)
        sources = [outputs[at] for at in wanted]

        def segment(part: Recurrence, keeps: bool) -> dict[Source, Value]:
            missing = [*checkpoints, *(() if keeps else kept)]
            slices = {x: y for x, y in part.scanned.items() if x not in missing}
            with origin_scope(origin._replace(recomputed=not keeps)):
                first = {x: reshape(part.scanned[x], x.shape) for x in checkpoints}
                replay = replace(
                    forward, first=first, scanned=slices, length=part.length, trips=part.trips
                )
                history = self.compiler.forward(replay, [Source(Use.STACKED, x) for x in missing])
            slices |= {x: history[Source(Use.STACKED, x)] for x in missing}
            return self.compiler.backward(replace(part, scanned=slices), [*part.lasts, *sources])

        backward = replace(backward, scanned={**backward.scanned, **kept, **checkpoints})
        backward = backward.only_for([source.value for source in sources])
        made = _in_segments(backward, layout, sources, segment, checkpoints, kept)
        return {at: made[outputs[at]] for at in wanted}

    def _layout(self, scan: Recurrence) -> list[_Segments]:
        """The first segments are those that keep, since they run however few the trips are."""
        size = self._size(scan)
        count, rest = divmod(scan.length, size)
        share = self.checkpointing.keeping if self.costly else 1
        keeping = math.floor(count * share)
        layout = (size, keeping, True), (size, count - keeping, False), (rest, 1, share == 1)
        return [_Segments(*each) for each in layout if each[0] and each[1]]

    def _size(self, scan: Recurrence) -> int:
        """Chooses the number of trips in a segment."""
        body, carried = self.loop.body, sum(x.type.nbytes for x in scan.first)
        replayed = carried + 2 * sum(x.type.nbytes for x in self.costly or ())  # and gradients
        # This makes the checkpoints as large as all that one segment needs, so their sum is least.
        size = math.sqrt(scan.length * carried / max(replayed, 1))
        sums = None in self.loop.joined[self.loop.carried :]  # whose bits follow the segments
        if sums or not self.checkpointing.is_short:
            rows = min([y.shape[0] for y in products_with_weights(scan, body)], default=MANY_ROWS)
            multiply_adds = sum(node.op.multiply_adds(node) for node in body.nodes)
            elements = sum(node.outputs[0].size for node in body.nodes)
            seconds = self.compiler.target.seconds(multiply_adds, elements, 0)
            size = max(size, min(MANY_ROWS / max(rows, 1), MANY_TRIPS), SEGMENT_SECONDS / seconds)
        return _even_size(scan.length, max(size, 1))


def _even_size(length: int, size: float) -> int:
    """A size near that one. One that divides the length is best, as it needs only one body."""
    best = min(divisors(length), key=lambda divisor: abs(math.log(divisor / size)))
    if 0.7 * size <= best <= 1.3 * size:
        return best
    return -(-length // max(round(length / size), 1))


def _in_segments(
    scan: Recurrence,
    layout: Sequence[_Segments],
    sources: Collection[Source],
    segment: Callable[[Recurrence, bool], Mapping[Source, Value]],
    checkpoints: Container[Value] = (),
    kept: Container[Value] = (),
) -> dict[Source, Value]:
    """Runs a scan as a loop over segments.

    `segment` is given the scan of one and whether that keeps, and gives the sources and the last
    carried values. Among the scanned values, `checkpoints` have one row for each segment, and those
    that are `kept` have none for a segment that does not keep.
    """
    sources, first = [*scan.lasts, *sources], list(scan.first.values())
    scanned, segments = list(scan.scanned.values()), None
    if scan.trips:  # each segment is told how many trips are left at its start
        starts = iota((sum(each.times for each in layout),), INT64) * layout[0].size
        scanned.append(left := reshape(scan.trips, (1,)) - starts)
        segments = reduce_sum(cast(left > 0, INT64), [0])

    def stretch(size: int, times: int, keeps: bool) -> Stretch:
        def trip(carried: Sequence[Value], slices: Sequence[Value]) -> Trip:
            part = replace(
                scan,
                first=dict(zip(scan.first, carried, strict=True)),
                scanned=dict(zip(scan.scanned, slices, strict=False)),
                length=size,
                trips=slices[-1] if scan.trips else None,
            )
            return by_use(segment(part, keeps), sources)

        def rows(x: Value) -> int:
            if x in checkpoints:
                return 1
            return 0 if x in kept and not keeps else size

        counts = [*map(rows, scan.scanned), *([1] if scan.trips else [])]
        return Stretch.of(trip, first, scanned, counts, times)

    stretches = [stretch(*each) for each in layout]
    return by_source(sources, loop_over(stretches, first, scanned, scan.reverse, segments))
