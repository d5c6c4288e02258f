"""Groups stored values into kernels.

Values join a *tiled group* when they can be computed a tile at a time together, so that what passes
between them stays in the cache. A value only ever joins a group that comes no earlier than any it
reads from, so no cycle can form. Groups too small to be worth a kernel then ride along with one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from refold.ir.elementwise import Pointwise
from refold.ir.fused import Fused, LiveRows, TiledGroup
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope
from refold.ir.indexing import Scatter
from refold.ir.masked import MaskedContraction
from refold.ir.step import Step
from refold.ir.views import Concat, Reshape, reshape
from refold.passes.fusion.materialise import choose_stored, underlying
from refold.passes.rows.dead import Flags, live_rows
from refold.target import Target

SMALL = 16384  # elements that are not worth sharing among threads
LARGEST_TILE = 2**17  # elements
FEWEST_TILES = 4
MOST_VALUES = 12  # in one tiled group, and tiled groups in one kernel
NEARBY = 4  # how many tiled groups back a value looks for one that reads the same data
SHORTEST_SKIPPED = 16  # elements that a dead row must save, to be worth a test
SOLITARY = {Kind.HOST, Kind.ATTENTION}  # these share no kernel, and store all of their outputs


class _Read(NamedTuple):
    """How a stored value reads another."""

    rows: int  # see Primitive.independent_rows
    pointwise: bool  # each element reads only the element at its own offset


@dataclass(frozen=True, eq=False)
class _Member:
    """A stored value, with the stored values that its computation reads."""

    value: Value
    reads: dict[Value, _Read]
    rows: int
    work: int  # elements visited
    live: Flags


@dataclass(eq=False)
class _Group:
    """A tiled group in the making."""

    members: list[_Member]
    rows: int
    position: int
    is_update: bool  # it changes a state, so shares no kernel with other work
    floats: bool  # small, and made from parameters alone: it can run wherever it is needed
    sources: set[_Group] = field(default_factory=set)

    @property
    def first(self) -> Value:
        return self.members[0].value

    @property
    def work(self) -> int:
        return max(member.work for member in self.members)

    def suits(self, value: Value, is_update: bool) -> bool:
        """Whether the value may share a kernel with this group."""
        same_stage = self.first.node.origin.stage is value.node.origin.stage
        return (
            same_stage and self.is_update == is_update and not {self.kind, value.op.kind} & SOLITARY
        )

    @property
    def kind(self) -> Kind:
        return self.first.op.kind


def fuse(step: Step, target: Target, enabled: bool, for_memory: bool = False) -> Step:
    """Returns a step of `Fused` and host nodes, with only reshapes between them.

    Where a library runs products, a contraction reads only views and its group holds nothing else.
    Updates share their kernels only with each other. A result that is written over a parameter
    stays behind the parameter's other readers.
    """
    graph, into_products = step.graph, not target.library_products
    stored = choose_stored(graph, enabled, into_products, for_memory)
    updates = set(map(underlying, step.results.updates))
    live, firsts = live_rows(graph), (node.outputs[0] for node in graph.nodes)
    members = [_member(value, stored, live.get(value, ())) for value in firsts if value in stored]
    overwritten = {
        underlying(graph.results[r]): graph.parameters[p] for r, p in step.replaced.items()
    }
    groups = _group(members, updates, overwritten, enabled, into_products)
    kernels = _gather_kernels(groups) if enabled else [[group] for group in groups]
    if enabled and into_products:
        kernels = _with_their_concatenations(kernels, graph)
    return replace(step, graph=_rebuild(graph, kernels))


def _member(root: Value, stored: set[Value], live: Flags) -> _Member:
    reads: dict[Value, _Read] = {}
    seen, pending = set(), [(root, _Read(root.size, True))]
    while pending:
        value, read = pending.pop()
        node = value.node
        for position, source in enumerate(node.inputs):
            rows = math.gcd(read.rows, node.op.independent_rows(node, position))
            deeper = _Read(rows, read.pointwise and _reads_in_step(node, position))
            if source in stored:
                other = reads.get(source, deeper)
                reads[source] = _Read(
                    math.gcd(rows, other.rows), deeper.pointwise & other.pointwise
                )
            elif (source, deeper) not in seen:
                seen.add((source, deeper))
                pending.append((source, deeper))
    writes_in_parts = isinstance(root.op, Concat | Scatter)
    rows = root.op.independent_rows(root.node, 0) if writes_in_parts else root.size
    visited = [x.size for x in root.node.inputs if root.op.kind is Kind.LOOP_NEST]
    live = tuple(flag for flag in live if flag.array in stored)
    return _Member(root, reads, rows, max([root.size, *visited]), live)


def _reads_in_step(node: Node, position: int) -> bool:
    """Whether each element reads only the input's element at its own offset."""
    is_start = isinstance(node.op, Scatter) and position == 2
    return is_start or isinstance(node.op, Pointwise | Reshape)


def _group(
    members: list[_Member],
    updates: set[Value],
    overwritten: dict[Value, Value],
    enabled: bool,
    into_products: bool,
) -> list[_Group]:
    """Puts each value into the first group that can take it, or else into a new one.

    `overwritten` maps each result that replaces a parameter to that parameter.
    """
    groups: list[_Group] = []
    group_of: dict[Value, _Group] = {}
    reading: dict[Value, set[_Group]] = {parameter: set() for parameter in overwritten.values()}
    for member in members:
        value, is_update = member.value, member.value in updates
        sources = {group_of[read] for read in member.reads if read in group_of}
        # What replaces a parameter also waits for all that read it.
        if value in overwritten:
            sources |= reading[overwritten[value]]
        floats = enabled and member.work <= SMALL and all(source.floats for source in sources)
        floats &= (
            not is_update
            and value not in overwritten
            and value.op.kind not in (*SOLITARY, Kind.CONTRACTION)
        )
        for group in _candidates(member, sources, floats, groups) if enabled else ():
            fits = group.suits(value, is_update) and len(group.members) < MOST_VALUES
            fits &= into_products or group.kind is not Kind.CONTRACTION
            # A tile must not be written over what other tiles are yet to read.
            fits &= all(
                m.reads[x].pointwise
                for m in group.members
                if (x := overwritten.get(value)) in m.reads
            )
            if fits and (rows := _rows_if_joined(group, member)):
                group.members.append(member)
                group.rows = rows
                break
        else:
            group = _Group([member], member.rows, len(groups), is_update, floats)
            groups.append(group)
        group.sources |= sources - {group}
        for parameter in reading.keys() & member.reads.keys():
            reading[parameter].add(group)
        group_of.update(dict.fromkeys(value.node.outputs, group))
    return groups


def _candidates(
    member: _Member, sources: set[_Group], floats: bool, groups: list[_Group]
) -> Iterator[_Group]:
    """The groups that `member` could join without moving ahead of what it reads, best first."""
    if member.value.op.kind is Kind.CONTRACTION or not member.value.size:
        return
    if groups and _rides_along(groups[-1], member):
        yield groups[-1]
    binding = [source for source in sources if floats or not source.floats]
    latest = max(binding, key=lambda group: group.position, default=None)
    if latest:
        # Computing early what is larger than its inputs would cost memory.
        grows = member.value.size > latest.work and latest.position < len(groups) - NEARBY
        if not grows:
            yield latest
    start = max(latest.position + 1 if latest else 0, len(groups) - NEARBY)
    recent = itertools.takewhile(lambda g: g.kind is not Kind.CONTRACTION, reversed(groups[start:]))
    nearby = [group for group in recent if not floats and not group.floats]
    yield from [group for group in nearby if _shared_reads(group, member)]
    for group in nearby:
        # What a host step gives, such as a sum over workers, must not wait for another's.
        waits = any(source.kind is Kind.HOST for source in sources | group.sources)
        if max(group.work, member.work) <= (1 if waits else 16) * SMALL:
            yield group


def _rides_along(group: _Group, member: _Member) -> bool:
    """Whether the member is an activation that is recomputed just after the product that gives its
    gradient. That product's epilogue reads the same data, and does much the same work."""
    is_alike = group.kind is Kind.CONTRACTION and group.first.size == member.value.size
    return is_alike and member.value.node.origin.recomputed and len(member.reads) == 1


def _shared_reads(group: _Group, member: _Member) -> list[_Read]:
    """Lists how the group and the member each read the large values that both of them read."""
    return [
        read
        for other in group.members
        for value, own in member.reads.items()
        if value in other.reads and 4 * value.size >= min(member.work, other.work) > SMALL
        for read in (own, other.reads[value])
    ]


def _rows_if_joined(group: _Group, member: _Member) -> int | None:
    """Returns the group's independent rows with the member in it, or None if it cannot join."""
    inner = [member.reads[m.value] for m in group.members if m.value in member.reads]
    if group.kind is Kind.CONTRACTION:
        follows = isinstance(member.value.op, Pointwise | Reshape)
        follows &= bool(inner) or _rides_along(group, member)
        follows &= _skips_as_much(member, group.members[0])
        return group.rows if follows and all(read.pointwise for read in inner) else None
    reads = inner or _shared_reads(group, member)
    rows = math.gcd(group.rows, member.rows, *[read.rows for read in reads])
    work = max(group.work, member.work)
    fits = work <= 2 * SMALL or (rows >= FEWEST_TILES and work // rows <= LARGEST_TILE)
    return rows if fits and group.first.size else None


def _skips_as_much(member: _Member, product: _Member) -> bool:
    """Whether the member is dead in every row that a product leaves out, as an epilogue is."""
    op = product.value.op
    if not isinstance(op, MaskedContraction) or op.depth:
        return True
    return bool(product.live) and product.live[0] in member.live


def _live_rows(group: _Group) -> tuple[LiveRows, ...]:
    """The masks by which a tiled group's loops can skip rows. Heavy nodes have their own."""
    if group.kind in (*SOLITARY, Kind.CONTRACTION):
        return ()
    return tuple(
        LiveRows(member.value, flag.array, tuple((stride, size) for stride, size in flag.digits))
        for member in group.members
        for flag in member.live
        if all(x.stride * member.work >= SHORTEST_SKIPPED * member.value.size for x in flag.digits)
    )


def _gather_kernels(groups: list[_Group]) -> list[list[_Group]]:
    """Puts floating groups just ahead of their first reader, and minor ones behind their source."""
    place = {group: group.position for group in groups}
    first_reader: dict[_Group, int] = {}
    for floating in (False, True):
        for group in reversed([group for group in groups if group.floats == floating]):
            place[group] = first_reader.get(group, group.position)
            for source in group.sources:
                if (
                    source.floats
                    and source.first.node.origin.stage is group.first.node.origin.stage
                ):
                    first_reader[source] = min(first_reader.get(source, len(groups)), place[group])

    kernels: list[list[_Group]] = []
    for group in sorted(groups, key=lambda g: (place[g], not g.floats, g.position)):
        last = kernels[-1] if kernels else []
        if last and len(last) < MOST_VALUES and last[-1].suits(group.first, group.is_update):
            leads = all(other.floats and place[other] == place[group] for other in last)
            trails = (
                not group.sources.isdisjoint(last)
                and all(other.kind is not Kind.CONTRACTION for other in (*last, group))
                and 8 * group.work <= max(other.work for other in last)
            )
            if leads or trails:
                last.append(group)
                continue
        kernels.append([group])
    return kernels


def _with_their_concatenations(kernels: list[list[_Group]], graph: Graph) -> list[list[_Group]]:
    """Products join the concatenation that follows them, so that they can write into it."""

    def only_feeds(kernel: list[_Group], joined: Value) -> bool:
        last = kernel[-1].members[-1].value
        is_product = kernel[-1].kind is Kind.CONTRACTION and kernel[-1].suits(
            joined, is_update=False
        )
        return is_product and graph.has_one_use(last) and graph.readers[last] == [joined.node]

    merged: list[list[_Group]] = []
    for kernel in kernels:
        first = kernel[0].first
        joins = isinstance(first.op, Concat) and not kernel[0].is_update
        while joins and merged and len(kernel) < MOST_VALUES and only_feeds(merged[-1], first):
            kernel = merged.pop() + kernel
        merged.append(kernel)
    return merged


def _rebuild(graph: Graph, kernels: list[list[_Group]]) -> Graph:
    """Returns the graph with one node for each kernel."""
    leaving = set(map(underlying, graph.results))
    inputs_of = []
    for kernel in kernels:
        members = [member for group in kernel for member in group.members]
        own = {member.value for member in members}
        read = [x for member in members for x in member.reads]
        read += [rows.mask for group in kernel for rows in _live_rows(group)]
        inputs_of.append(tuple(dict.fromkeys(x for x in read if x not in own)))
        leaving.update(inputs_of[-1])

    new = {value: value for value in graph.parameters}

    def current(value: Value) -> Value:
        with origin_scope(value.node.origin):
            return reshape(new[underlying(value)], value.shape)

    for kernel, inputs in zip(kernels, inputs_of, strict=True):
        node = kernel[-1].first.node
        backward = node.origin.stage is Stage.BACKWARD
        with origin_scope(Origin(node.origin.name, stage=node.origin.stage)):
            if node.op.kind is Kind.HOST:
                old, made = node.outputs, node.op.apply(*map(current, node.inputs))
            else:
                old = tuple(m.value for g in kernel for m in g.members if m.value in leaving)
                old = node.outputs if node.op.kind in SOLITARY else old
                tiled_groups = tuple(
                    TiledGroup(tuple(m.value for m in g.members), g.rows, backward, _live_rows(g))
                    for g in kernel
                )
                fused = Fused(Graph(inputs, old), tiled_groups, _overwrites(kernel, inputs, old))
                made = fused.apply(*[new[value] for value in inputs])
        new.update(zip(old, made, strict=True))
    return Graph(graph.parameters, tuple(map(current, graph.results)))


def _overwrites(
    kernel: list[_Group], inputs: tuple[Value, ...], outputs: tuple[Value, ...]
) -> tuple[tuple[int, int], ...]:
    """The (output, input) pairs in which each element of the input is last read before, or as,
    the same element of the output is written."""
    order = [(group, member) for group in kernel for member in group.members]

    def is_safe(place: int, x: Value) -> bool:
        group, writer = order[place]
        for other_place, (other_group, reader) in enumerate(order):
            if any(flag.array is x for flag in reader.live):
                return False
            if (read := reader.reads.get(x)) is None:
                continue
            if other_place > place:
                return False
            exact = reader is writer or group.kind is Kind.CONTRACTION
            if other_group is group and not (
                read.pointwise if exact else read.rows % group.rows == 0
            ):
                return False
        return True

    return tuple(
        (outputs.index(writer.value), position)
        for place, (_, writer) in enumerate(order)
        if writer.value in outputs
        and _reads_in_step(writer.value.node, len(writer.value.node.inputs) - 1)
        for position, x in enumerate(inputs)
        if (x.size, x.type.nbytes) == (writer.value.size, writer.value.type.nbytes)
        and is_safe(place, x)
    )
