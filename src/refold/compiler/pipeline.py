"""Every stage of the compiler, in order.

REFOLD_VERIFY=1 checks the graph after each pass. REFOLD_PRINT=simplify,fuse (or all) prints it.
"""

from functools import partial
from typing import Any

from refold.codegen.kernel_cache import KernelCache
from refold.compiler.candidates import choose
from refold.compiler.instructions import Lowered, list_instructions
from refold.compiler.summary import summarise
from refold.compiler.tasks import TaskMaker
from refold.ir.graph import Stage
from refold.ir.step import Step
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
from refold.passes.streaming.loops import ways_to_stream
from refold.plan import Plan
from refold.settings import Options


def run_pipeline(step: Step, options: Options, kernels: KernelCache[Any]) -> tuple[Plan, Lowered]:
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
    sums = [on_graph(split_reductions, Stage.BACKWARD), on_graph(scatter_in_place)]
    paging = partial(page_in, most_bytes=panel_bytes(step))
    lean: list[Pass] = [*sums, on_graph(rematerialise), paging, separate_results]
    fusion = partial(fuse, target=target, enabled=options.fuse)
    plain = TaskMaker(kernels, [*sums, separate_results, fusion], heeds_hints=False)
    recomputing = TaskMaker(kernels, [*lean, fusion], heeds_hints=True)
    frugal = TaskMaker(kernels, [*lean, partial(fusion, frugal=True)], heeds_hints=True)

    # 3. The planner schedules the tasks. The baseline recomputes nothing; the other candidates
    # recompute, and may stream and page. A checker that shares no code with it replays the choice.
    baseline = plain.keeping_all(run_passes(step, partial(pack_weights, target=target)))
    streamings = ways_to_stream(step) if options.stream else iter(())
    chosen = choose(options.memory, step, baseline, recomputing, frugal, streamings)
    chosen.check()

    # 4. It is written down for the user and for the device. The driver compiles its kernels.
    plan = summarise(chosen, baseline, options.memory)
    return plan, list_instructions(chosen, kernels, options.threads)
