"""The operator behind `sym.contrib.cond`. It holds nets, so it is declared above `ops`."""

from collections.abc import Sequence
from functools import lru_cache, partial

from refold.ir.dtypes import INT64
from refold.ir.elementwise import Copy, equal, not_equal, select
from refold.ir.graph import Value
from refold.ir.scanning import Trip
from refold.ir.types import Count, Shape, require
from refold.ir.views import full, reshape
from refold.mx.graph.inference import Inference
from refold.mx.graph.nodes import Output
from refold.mx.graph.subgraphs import StepContext, Subgraph, input_count, nets_in, updated_inputs
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, numbered_outputs, operator
from refold.mx.ops.relations import Slots
from refold.ops.loops import only_if


@lru_cache(maxsize=64)
def _parsed(subgraphs: str, places: tuple[Shape, ...], outputs: int) -> list[Subgraph]:
    """Returns the condition, and then the two branches."""
    nets, positions = nets_in(subgraphs, 3), {at for each in places for at in each}
    require(
        [len(net.variables) for net in nets] == list(map(len, places))
        and positions == set(range(len(positions))),
        "needs an input for each variable of its condition and its branches",
    )
    require(len(nets[0].heads) == 1, "its condition must have one output")
    require(all(len(x.heads) == outputs for x in nets[1:]), f"each branch needs {outputs} outputs")
    return [
        Subgraph(net, dict(zip(net.variables, each, strict=True)))
        for net, each in zip(nets, places, strict=True)
    ]


def _parts(settings: Settings) -> list[Subgraph]:
    places = settings.cond_input_locs, settings.then_input_locs, settings.else_input_locs
    return _parsed(settings.subgraphs, places, settings.num_outputs)


def _dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    condition, *branches = _parts(settings)
    condition.relate_dtypes(inputs)
    for branch in branches:
        branch.relate_dtypes(inputs, outputs)


def _shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    for number, part in enumerate(_parts(settings)):
        inside = Inference(part.net)
        shapes = {variable: inputs[at].shape for variable, at in part.inputs.items()}
        inside.solve(shapes, part.known_dtypes(inputs))
        for variable, at in part.inputs.items():
            inputs[at].learn_shape(inside.slot(Output(variable)).shape)
        for slot, head in zip(outputs if number else (), part.net.heads, strict=False):
            slot.learn_shape(inside.slot(head).shape)


def _outputs_if(
    holds: Value, branch: Subgraph, inputs: Sequence[Value], run: LoweringContext
) -> Sequence[Value]:
    """Lowers one branch. It draws, and updates auxiliary states, only if it is taken."""
    auxiliary = {inputs[at]: at for at in updated_inputs([branch])}
    changed: set[Value] = set()

    def step(states: Sequence[Value], operands: Sequence[Value]) -> Trip:
        *given, position = operands
        context = StepContext(run, position, [])
        before = {given[at]: x for at, x in zip(auxiliary.values(), states, strict=True)}
        context.updates.update(before)
        results = branch.lower(given, context)
        after = [context.updates[x] for x in before]
        changed.update(x for x, a, b in zip(auxiliary, states, after, strict=True) if a is not b)
        return Trip(after, results)

    first = [run.updates.get(x, x) for x in auxiliary]
    lasts, outputs, _ = only_if(holds, step, first, [*inputs, full((), 0, INT64)])
    run.updates |= {x: Copy()(y) for x, y in zip(auxiliary, lasts, strict=True) if x in changed}
    return outputs


@operator(
    "_cond",
    shapes=_shapes,
    dtypes=_dtypes,
    outputs=lambda s: numbered_outputs(s.num_outputs) if s.num_outputs > 1 else ["output"],
    named_inputs=lambda s: [f"input{at}" for at in range(input_count(_parts(s)))],
    states=lambda s: [f"input{at}" for at in updated_inputs(_parts(s))],
)
def cond(
    *inputs: Value,
    subgraphs: str,
    num_outputs: Count,
    cond_input_locs: Shape,
    then_input_locs: Shape,
    else_input_locs: Shape,
    run: LoweringContext,
    **notes: str,
) -> list[Value]:
    places = cond_input_locs, then_input_locs, else_input_locs
    condition, first, second = _parsed(subgraphs, places, num_outputs)
    (answer,) = condition.lower(inputs, run)
    require(answer.size == 1, f"its condition must give one number, not shape {answer.shape}")
    holds, fails = (compare(reshape(answer, ()), 0) for compare in (not_equal, equal))
    taken = _outputs_if(holds, first, inputs, run), _outputs_if(fails, second, inputs, run)
    for a, b in zip(*taken, strict=True):
        require(a.type == b.type, f"one branch gives {a.type}, and the other {b.type}")
    return list(map(partial(select, holds), *taken))
