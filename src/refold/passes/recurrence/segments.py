"""Replaces each scan, and each gradient of one, by a loop over segments of its trips.

The forward loop notes the carried values before each segment, as a *checkpoint*. The backward loop
takes the segments from the last. It replays one from its checkpoint, to find the carried values of
each trip, and then goes back through those trips.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Node, Origin, Value, current_origin, origin_scope
from refold.ir.loop import Loop
from refold.ir.recurrence import (
    LoopGradient,
    Recurrence,
    Source,
    Trip,
    Use,
    by_source,
    sweep,
    used_as,
)
from refold.ir.reductions import reduce_sum
from refold.ir.types import divisors
from refold.ir.views import iota, reshape
from refold.passes.recurrence.kept import costly_values
from refold.passes.recurrence.products import MANY_ROWS, TripCompiler, products_with_weights
from refold.target import Target

SEGMENT_SECONDS = 1e-3  # of forward work, beside which Python's time for a segment is small


class Checkpointing(Enum):
    """What a forward loop keeps for its gradient, from the fastest choice to the smallest."""

    PRODUCTS = "products"  # enough of each trip that a replay is only elementwise work
    SEGMENTS = "segments"  # the checkpoints alone
    SHORT_SEGMENTS = "short segments"  # the same, with the segments that need the least memory


class _Saved(NamedTuple):
    """What a forward loop leaves for the backward ones. The keys are values of its body."""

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
        may_repeat = nodes[0].origin.remat_hint is not False
        own = checkpointing if may_repeat else Checkpointing.PRODUCTS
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
        outputs = scan.sources(self.loop.body.results, self.loop.joined)
        keeps = self.costly if self.costly and self.checkpointing is Checkpointing.PRODUCTS else []
        kept = [Source(Use.STACKED, x) for x in keeps]
        starts = [] if self.costly is None else [Source(Use.STACKED, x) for x in scan.first]
        sources = [*[outputs[at] for at in wanted], *kept]
        scan = scan.only_for([source.value for source in (*sources, *starts)])

        def segment(part: Recurrence) -> dict[Source, Value]:
            lasts = [Source(Use.LAST, x) for x in part.first]
            checkpoints = {x: reshape(part.first[x.value], (1, *x.value.shape)) for x in starts}
            return self.compiler.forward(part, [*lasts, *sources]) | checkpoints

        made = _in_segments(scan, self._size(inputs), [*sources, *starts], segment)
        checkpoints, stacks = ({x.value: made[x] for x in group} for group in (starts, kept))
        self.saved = _Saved(checkpoints, stacks, current_origin())
        return {at: made[outputs[at]] for at in wanted}

    def backward(
        self, op: LoopGradient, inputs: Sequence[Value], wanted: Collection[int]
    ) -> dict[int, Value]:
        """Returns the wanted gradients, by position."""
        given = inputs[: len(self.loop.sliced)]
        if self.saved is None:  # the graph has no forward loop
            self.forward(given, ())
        assert self.saved is not None
        (checkpoints, kept, origin), (forward, backward) = self.saved, op.recurrences(inputs)
        outputs = op.sources(backward)
        sources = [outputs[at] for at in wanted]
        missing = [*forward.first, *[x for x in self.costly or () if x not in kept]]
        recomputes = self.checkpointing is not Checkpointing.PRODUCTS
        replaying = origin._replace(recomputed=recomputes)

        def segment(part: Recurrence) -> dict[Source, Value]:
            lasts = [Source(Use.LAST, x) for x in part.first]
            slices = {x: y for x, y in part.scanned.items() if x not in checkpoints}
            with origin_scope(replaying):
                first = {x: reshape(part.scanned[x], x.shape) for x in checkpoints}
                replay = replace(
                    forward, first=first, scanned=slices, length=part.length, trips=part.trips
                )
                history = self.compiler.forward(replay, [Source(Use.STACKED, x) for x in missing])
            slices |= {
                source.value: stack
                for source, stack in history.items()
                if source.use is Use.STACKED
            }
            return self.compiler.backward(replace(part, scanned=slices), [*lasts, *sources])

        backward = replace(backward, scanned={**backward.scanned, **kept, **checkpoints})
        backward = backward.only_for([source.value for source in sources])
        made = _in_segments(backward, self._size(given), sources, segment)
        return {at: made[outputs[at]] for at in wanted}

    def _size(self, inputs: Sequence[Value]) -> int:
        """Chooses the number of trips in a segment."""
        body, length = self.loop.body, self.loop.slices
        carried = sum(x.type.nbytes for x in body.parameters[: self.loop.carried])
        replayed = carried + 2 * sum(x.type.nbytes for x in self.costly or ())  # and gradients
        # This makes the checkpoints as large as all that one segment needs, so their sum is least.
        size = math.sqrt(length * carried / max(replayed, 1))
        sums = None in self.loop.joined[self.loop.carried :]  # whose bits follow the segments
        if sums or self.checkpointing is not Checkpointing.SHORT_SEGMENTS:
            products = products_with_weights(Recurrence.of(self.loop, inputs), body)
            rows = min([y.shape[0] for y in products], default=MANY_ROWS)
            multiply_adds = sum(node.op.multiply_adds(node) for node in body.nodes)
            elements = sum(node.outputs[0].size for node in body.nodes)
            seconds = self.compiler.target.seconds(multiply_adds, elements, 0)
            size = max(size, MANY_ROWS / max(rows, 1), SEGMENT_SECONDS / seconds)
        return _even_size(length, max(size, 1))


def _even_size(length: int, size: float) -> int:
    """A size near that one. One that divides the length is best, as it needs only one body."""
    best = min(divisors(length), key=lambda divisor: abs(math.log(divisor / size)))
    if 0.7 * size <= best <= 1.3 * size:
        return best
    return -(-length // max(round(length / size), 1))


def _in_segments(
    scan: Recurrence,
    size: int,
    sources: Collection[Source],
    segment: Callable[[Recurrence], Mapping[Source, Value]],
) -> dict[Source, Value]:
    """Runs a scan as a loop over segments. `segment` is given the scan of one, and gives the
    sources and the last carried values."""
    sources = [*[Source(Use.LAST, x) for x in scan.first], *sources]
    scanned, segments = list(scan.scanned.values()), None
    if scan.trips:  # each segment is told how many trips are left at its start
        left = reshape(scan.trips, (1,)) - iota((-(-scan.length // size),), INT64) * size
        scanned.append(left)
        segments = reduce_sum(cast(left > 0, INT64), [0])

    def trip(carried: Sequence[Value], slices: Sequence[Value], length: int) -> Trip:
        made = segment(
            replace(
                scan,
                first=dict(zip(scan.first, carried, strict=True)),
                scanned=dict(zip(scan.scanned, slices, strict=False)),
                length=length,
                trips=slices[-1] if scan.trips else None,
            )
        )
        return Trip(*[[made[Source(use, x)] for x in used_as(use, sources)] for use in Use])

    first = list(scan.first.values())
    return by_source(
        sources, sweep(trip, first, scanned, scan.length, size, scan.reverse, segments)
    )
