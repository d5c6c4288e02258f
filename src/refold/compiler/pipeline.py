"""Every stage of the compiler, in order.

REFOLD_VERIFY=1 checks the graph after each pass. REFOLD_PRINT=simplify,fuse (or all) prints it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from refold.codegen.kernel_cache import KernelCache
from refold.compiler.candidates import choose
from refold.compiler.instructions import Lowered, list_instructions
from refold.compiler.lowerings import Lowerings, Prepared
from refold.compiler.memo import Memo
from refold.compiler.summary import summarise
from refold.compiler.task_maker import Kernels, TaskMaker
from refold.ir.graph import Stage
from refold.ir.step import Signature, Step
from refold.passes.attention.recognise import recognise_attention
from refold.passes.attention.spell_out import spell_out_attention
from refold.passes.boundary import lift_constants, separate_results, snapshot_states
from refold.passes.decompose import decompose
from refold.passes.fusion.groups import fuse
from refold.passes.layout import assign_layouts
from refold.passes.low_rank import lower_low_rank
from refold.passes.manager import Pass, on_graph, run_passes
from refold.passes.min_cut import rematerialise
from refold.passes.pack import pack_weights
from refold.passes.paging import page_in, panel_bytes
from refold.passes.scatter_in_place import scatter_in_place
from refold.passes.simplify import simplify
from refold.passes.small_contractions import lower_small_contractions
from refold.passes.split_reductions import split_reductions
from refold.plan import Plan
from refold.settings import Options


class PlannedStep(NamedTuple):
    plan: Plan
    signature: Signature
    lowered: Lowered


def prepare(step: Step, options: Options, kernels: KernelCache[Any]) -> Prepared:
    """The passes, none of which depends on the budget."""
    target = kernels.target

    # 1. Whatever sets the bits of a forward value comes before any choice about memory.
    step = run_passes(
        step,
        on_graph(simplify),
        on_graph(recognise_attention),
        on_graph(spell_out_attention, target),
        snapshot_states,
        on_graph(decompose),
        on_graph(simplify),
        lift_constants,
        on_graph(lower_small_contractions, target),
        on_graph(assign_layouts, target),
        on_graph(lower_low_rank, target),
        on_graph(split_reductions, Stage.FORWARD),
    )

    # 2. Each candidate, and each loop's body, goes on from there to kernels, and then to tasks.
    maker = partial(
        TaskMaker,
        Kernels(kernels),
        [on_graph(split_reductions, Stage.BACKWARD), on_graph(scatter_in_place)],
    )
    savings: list[Pass] = [on_graph(rematerialise), partial(page_in, most_bytes=panel_bytes(step))]
    fusion = partial(fuse, target=target, enabled=options.fuse)
    return Prepared(
        step,
        partial(pack_weights, target=target),
        plain=maker([], [separate_results, fusion]),
        lean=maker(savings, [separate_results, fusion]),
        frugal=maker(savings, [separate_results, partial(fusion, frugal=True)]),
    )


def run_pipeline(
    build: Callable[[], Step], options: Options, kernels: KernelCache[Any], memo: Memo
) -> PlannedStep:
    lowerings = Lowerings(lambda: prepare(build(), options, kernels), memo, options.stream)

    # 3. The planner schedules the tasks. The baseline recomputes nothing; the other candidates
    # recompute, and may stream and page. A checker that shares no code with it replays the choice.
    chosen = choose(options.memory, lowerings)
    chosen.check()

    # 4. It is written down for the user and for the device. The driver compiles its kernels.
    plan, outline = summarise(chosen, lowerings.baseline, options.memory), lowerings.outline
    lowered = list_instructions(chosen, outline.constants, options.threads)
    return PlannedStep(plan, outline.signature, lowered)
