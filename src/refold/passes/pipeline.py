"""Every pass, in the order in which it runs.

REFOLD_VERIFY=1 checks the graph after each pass. REFOLD_PRINT=simplify,fuse (or all) prints it.
"""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from refold.ir.graph import Graph, Node, Stage
from refold.ir.step import Role, Step
from refold.passes.attention.methods import choose_attention_methods
from refold.passes.attention.recognise import recognise_attention
from refold.passes.boundary import lift_constants, separate_results, snapshot_states
from refold.passes.decompose import decompose
from refold.passes.experts import keep_adapters_apart, spell_out_groups
from refold.passes.fusion.groups import fuse
from refold.passes.half_precision import round_factors
from refold.passes.hoist import hoist
from refold.passes.integer_weights import recognise_integer_weights
from refold.passes.layout import assign_layouts
from refold.passes.low_rank import lower_low_rank
from refold.passes.manager import Pass, on_graph, run_passes
from refold.passes.min_cut import rematerialise
from refold.passes.narrow_weights import narrow_weights
from refold.passes.pack import pack_weights
from refold.passes.paging import mark_paged, page_in, panel_bytes
from refold.passes.recurrence.segments import Checkpointing, segment_scans
from refold.passes.recurrence.unroll import unroll_short_scans
from refold.passes.rows.skip import skip_rows
from refold.passes.scatter_in_place import scatter_in_place
from refold.passes.simplify import simplify
from refold.passes.small_contractions import lower_small_contractions
from refold.passes.split_reductions import split_reductions
from refold.passes.streaming.loops import stream
from refold.passes.streaming.strips.loops import stream_strips
from refold.passes.streaming.strips.tilings import StripTiling
from refold.passes.streaming.tilings import LoopTiling
from refold.target import Target

# Part 1 runs only for training, while `refold.train.steps` builds the step.


def before_differentiation(forward: Step) -> Step:
    """Attention must be one primitive by now, so that its gradient is one too."""
    return run_passes(
        forward,
        on_graph(unroll_short_scans),
        on_graph(simplify),
        on_graph(recognise_integer_weights),
        on_graph(recognise_attention),
        on_graph(keep_adapters_apart),
    )


def after_adding_the_optimizer(step: Step, urgent: Container[Node]) -> Step:
    """The `urgent` nodes move up to their inputs, so that no gradient is kept waiting for them."""
    return run_passes(step, on_graph(hoist, urgent))


# Part 2 runs once for each step. Whatever sets the bits of a forward value belongs here, before any
# choice about memory.


def settle_forward_values(
    step: Step, target: Target, checkpointing: Checkpointing, skips_rows: bool = True
) -> Step:
    """`checkpointing` changes only what scans keep, and none of the bits that they compute.
    Nor does `skips_rows` change any."""
    return run_passes(
        step,
        on_graph(unroll_short_scans),
        on_graph(simplify),
        on_graph(recognise_integer_weights),
        on_graph(recognise_attention),
        on_graph(keep_adapters_apart),
        _segmenting(target, checkpointing),
        on_graph(choose_attention_methods, target),
        on_graph(spell_out_groups, target),
        snapshot_states,
        on_graph(decompose),
        on_graph(narrow_weights, target),
        on_graph(simplify),
        lift_constants,
        on_graph(lower_small_contractions, target),
        on_graph(assign_layouts, target),
        on_graph(lower_low_rank, target),
        on_graph(round_factors, target),
        *[partial(skip_rows, target=target)] * skips_rows,
        on_graph(split_reductions, Stage.FORWARD),
    )


def _segmenting(target: Target, checkpointing: Checkpointing) -> Pass:
    settle = partial(_settle_a_trip, target=target, checkpointing=checkpointing)
    return on_graph(segment_scans, target, checkpointing, settle)


def _settle_a_trip(body: Graph, target: Target, checkpointing: Checkpointing) -> Graph:
    """Part 2 for the body of a scan."""
    return run_passes(
        Step.forward(body),
        on_graph(simplify),
        _segmenting(target, checkpointing),
        on_graph(decompose),
        on_graph(simplify),
        on_graph(lower_small_contractions, target),
        on_graph(assign_layouts, target),
        on_graph(split_reductions, Stage.FORWARD),
    ).graph


# Part 3 runs for each candidate, and again for the body of each loop in it.


class Strategy(NamedTuple):
    """Which passes may save memory. The default is the baseline, in which none does."""

    recomputes: bool = False  # backward recomputes what is nearly free, and follows nodes' hints
    pages: bool = False  # frozen weights stay in their files
    fuses_for_memory: bool = False  # the last resort, in which fusion gives up speed


@dataclass(frozen=True)
class CandidatePasses:
    """Takes a step that has been through part 2 on to kernels: `before_fusion`, then `fusion`."""

    step: Step
    target: Target
    fuses: bool  # the `fuse` option

    def before_fusion(
        self, strategy: Strategy, tiling: LoopTiling | StripTiling | None = None
    ) -> Step:
        if tiling is None:
            return self._save_memory(self.unstreamed, strategy)
        if isinstance(tiling, StripTiling):
            streamed = run_passes(self.step, on_graph(stream_strips, tiling))
        else:
            streamed = run_passes(self.step, on_graph(stream, tiling))
        return self.body_before_fusion(streamed, strategy)

    def body_before_fusion(self, body: Step, strategy: Strategy) -> Step:
        return self._save_memory(self._reorder_sums(body), strategy)

    @cached_property
    def unstreamed(self) -> Step:
        """The start that all candidates without streaming share."""
        return self._reorder_sums(self.step)

    def _reorder_sums(self, step: Step) -> Step:
        """Only a gradient may change the order of its sums, so these leave forward alone."""
        return run_passes(
            step, on_graph(split_reductions, Stage.BACKWARD), on_graph(scatter_in_place)
        )

    def _save_memory(self, step: Step, strategy: Strategy) -> Step:
        if strategy.recomputes:
            step = run_passes(step, on_graph(rematerialise))
        else:  # the baseline spends memory instead
            step = run_passes(step, partial(pack_weights, target=self.target))
        if strategy.pages:
            step = run_passes(step, mark_paged)
        if step.inputs_with(Role.PAGED):  # a placeholder is, under every strategy
            most_bytes, threads = panel_bytes(self.step), self.target.threads
            step = run_passes(step, partial(page_in, most_bytes=most_bytes, threads=threads))
        return step

    def fusion(self, step: Step, strategy: Strategy) -> Step:
        for_memory = strategy.fuses_for_memory
        return run_passes(
            step,
            separate_results,
            partial(fuse, target=self.target, enabled=self.fuses, for_memory=for_memory),
        )
