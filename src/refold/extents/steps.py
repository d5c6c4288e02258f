"""A forward step as a program whose sizes may vary. It serves a front end that has whole graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from refold.extents.analysis import Analysis, Sizing
from refold.extents.outlines import Outline, outline_of
from refold.extents.padder import Padder, variable_parameters
from refold.extents.padding import Padding
from refold.ir.graph import origin_scope, parameter
from refold.ir.step import Role, Step
from refold.ir.types import Shape, TensorType


def input_reference(position: int) -> int:
    """Returns the reference of an input. That of an output is its position."""
    return -1 - position


@dataclass(frozen=True, eq=False)
class ForwardProgram:
    """It keeps no graph, which is larger than its machine code, and so must `build` one again."""

    outline: Outline
    data_shapes: Sequence[Shape]
    item_sizes: Mapping[int, int]
    build: Callable[[], Step]
    sizings: Mapping[int, Sizing]  # by input, where known
    wanted: Collection[int]  # the inputs that get a gradient
    computes_padding: bool = False

    @classmethod
    def of(
        cls,
        step: Step,
        build: Callable[[], Step],
        sizings: Mapping[int, Sizing],
        wanted: Collection[int],
        computes_padding: bool = False,
    ) -> ForwardProgram:
        sizings = {**sizings, **dict.fromkeys(step.states, Sizing.WEIGHT)}
        shapes = [x.shape for x in step.graph.parameters]
        connections = tuple(step.states), step.has_key, step.roles, tuple(wanted)
        outline = Outline.joined([Outline.of_shapes(shapes), outline_of(step.graph)], connections)
        data = [shapes[at] for at, sizing in sizings.items() if sizing is Sizing.DATA]
        sizes = {at: y.dtype.itemsize * (2 if wanted else 1) for at, y in enumerate(step.outputs)}
        for at, x in enumerate(step.arguments.inputs):
            sizes[input_reference(at)] = x.dtype.itemsize * (2 if at in wanted else 1)
        return cls(outline, data, sizes, build, sizings, wanted, computes_padding)

    def describe(self, analysis: Analysis) -> None:
        graph = self.build().graph
        references = list(map(input_reference, range(len(graph.parameters))))
        for at, x in enumerate(graph.parameters):
            analysis.add_input(references[at], x.shape, self.sizings.get(at, Sizing.UNKNOWN))
        analysis.add_graph(0, graph, references, range(len(graph.results)))

    def padded(self, padding: Padding) -> Step:
        """Returns the padded step. The variables of the padding follow its other inputs."""
        step, piece = self.build(), padding.analysis.pieces[0]
        parameters = [
            parameter(x.node.origin.name, TensorType(padding.bounds.shape(axes), x.dtype))
            for x, axes in zip(piece.graph.parameters, piece.parameters, strict=True)
        ]
        variables = variable_parameters(padding)
        padder = Padder(padding, variables.__getitem__)
        learning = [at in self.wanted for at in range(len(parameters))]
        made = padder.inline(piece, parameters, learning, keeps_origins=True)
        for at, axes in enumerate(piece.results):  # so that nothing is computed for their padding
            with origin_scope(piece.graph.results[at].node.origin):
                made[at] = padder.masked(made[at], axes)
        arguments = step.argument_positions.filled_with(parameters)
        arguments = replace(arguments, inputs=(*arguments.inputs, *variables.values()))
        padded = Step.of(arguments, step.result_positions.filled_with(made))
        roles = [
            Role.INPUT if padding.bounds.vary(*axes) else role
            for role, axes in zip(step.roles, piece.parameters, strict=False)
        ]
        roles += [Role.INPUT] * len(variables)
        return replace(padded, roles=tuple(roles), batch_axes=step.batch_axes)
