"""Describes a fused node for a GPU, and shares its phases out among launches."""

from collections.abc import Iterator
from typing import NamedTuple

from refold.codegen.loop_nest import Kernel, LoopNest, Phase
from refold.codegen.tiled_groups import describe_tiled_group, lay_out_storage
from refold.codegen.triton.attention import describe_attention
from refold.codegen.triton.grouped import describe_grouped_product
from refold.codegen.triton.plain_attention import describe_plain_attention
from refold.codegen.triton.products import LibraryCall, Places, describe_product
from refold.ir.attention import PlainAttention, TiledAttention
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.ir.grouped import Grouped
from refold.target import SECONDS_PER_LAUNCH, GpuTarget, Resources

TILE = 4096  # elements: what a program writes of one is still in its cache when it reads it back
MOST_PROGRAMS = 1024  # that have private memory: enough to fill a device, and each takes many tiles


class PhaseGroup(NamedTuple):
    """Phases that are launched together.

    Usually a program takes a tile through all of a phase's nests, with a barrier after each. With
    `spread`, there is a launch for each nest instead, and its points are dealt to any number of
    programs.
    """

    phases: list[Phase]
    spread: bool

    @property
    def launches(self) -> int:
        return len(self.phases[0].body) if self.spread else 1

    @property
    def private_bytes(self) -> int:
        return max(min(p.chunks, MOST_PROGRAMS) * p.private_bytes for p in self.phases)


def describe(fused: Fused, target: GpuTarget) -> Kernel:
    """Describes a fused node as phases of loop nests and library calls."""
    kernel, storage = lay_out_storage(fused)
    for tiled_group in fused.tiled_groups:
        first = tiled_group.values[0]
        if isinstance(first.op, TiledAttention):
            describe_attention(first.node, kernel, storage, target)
        elif isinstance(first.op, PlainAttention):
            describe_plain_attention(first.node, Places(kernel, storage, TILE), target)
        elif isinstance(first.op, Grouped):
            describe_grouped_product(first, kernel, storage, target)
        elif first.op.kind is Kind.CONTRACTION:
            describe_product(first, kernel, storage, target, TILE)
        else:
            describe_tiled_group(tiled_group, kernel, storage, TILE)
    return kernel


def in_order(kernel: Kernel) -> Iterator[PhaseGroup | LibraryCall]:
    """Yields a kernel's launches and library calls.

    Neighbouring phases of one small tile share a launch, which costs more than they do.
    """
    small: list[Phase] = []
    for phase in kernel.phases:
        first = phase.body[0]
        is_long = phase.work > 2 * TILE * phase.chunks
        if isinstance(first, LoopNest) and phase.chunks == 1 and not is_long:
            small.append(phase)
            continue
        if small:
            yield PhaseGroup(small, spread=False)
            small = []
        if isinstance(first, LibraryCall):
            yield first
        else:
            is_alone = len(phase.body) == 1
            yield PhaseGroup([phase], is_alone or (is_long and phase.chunks <= MOST_PROGRAMS))
    if small:
        yield PhaseGroup(small, spread=False)


def needs(kernel: Kernel, target: GpuTarget) -> Resources:
    """The scratch, working memory and extra time that a kernel needs, for the planner."""
    parts = list(in_order(kernel))
    runs = [part for part in parts if isinstance(part, PhaseGroup)]
    calls = [part for part in parts if isinstance(part, LibraryCall)]
    launches = sum(run.launches for run in runs) + sum(call.launches for call in calls)
    copied = 2 * kernel.shared_bytes + sum(call.copied_bytes for call in calls)
    return Resources(
        kernel.shared_bytes + max([run.private_bytes for run in runs], default=0),
        kernel.multiply_adds,
        max([call.stage.working_bytes for call in calls], default=0),
        target.seconds(0, 0, copied) + (launches - 2) * SECONDS_PER_LAUNCH,
    )
