"""One graph of Dynamo's: hooked into AOTAutograd, and planned for each specialisation it meets."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refold.errors import Error
from refold.progress import progress
from refold.settings import chosen_memory
from refold.torch import internals
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.rescheduling.choose import choose
from refold.torch.rescheduling.emit import EmittedGraphs, emit
from refold.torch.rescheduling.joint import JointGraph
from refold.torch.rescheduling.names import input_names
from refold.torch.rescheduling.rewrite import rewrite
from refold.torch.rescheduling.summary import summarise
from refold.torch.rescheduling.tasks import AtenTasks, describe


class Specialisation(NamedTuple):
    """What a plan depends on that can change from call to call without Dynamo's noticing."""

    setting: str | int
    held_bytes: int  # of gradients from earlier steps
    arriving: frozenset[Node]  # the optional tangents that backward has been given before


class CompiledGraph:
    _tasks: AtenTasks

    def __init__(self, setting: str | int, pinned: bool, why_not_whole: str | None) -> None:
        self._setting = setting
        self._pinned = pinned  # by torch.compile's options, which outrank refold.options
        self._why_not_whole = why_not_whole
        self._arriving: frozenset[Node] = frozenset()
        self._programs: dict[Specialisation, EmittedGraphs] = {}
        self._numbered: list[EmittedGraphs] = []
        self._planning = Lock()
        self._mark: object = None  # by which its autograd nodes are known

    def compile(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if isinstance(self._setting, int):
            self._require_whole("a memory budget")  # before the slow part
        names = input_names(graph)

        def prepare(module: GraphModule, outputs: int | None) -> EmittedGraphs:
            self._tasks = describe(rewrite(JointGraph(module, outputs, names)))
            return self._program(self._specialisation(inputs))

        def partition(
            module: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **others: Any
        ) -> tuple[GraphModule, GraphModule]:
            if not joint_inputs:  # the body of a nested compile region, which stays one operator
                return internals.default_partition(
                    module, [], num_fwd_outputs=num_fwd_outputs, **others
                )
            program = prepare(module, num_fwd_outputs)
            return program.forward, program.backward

        def compile_inference(module: GraphModule, _: object) -> Callable[..., Any]:
            prepare(module, None)
            return internals.boxed(self._forward)

        def compile_forward(*_: object) -> Callable[..., Any]:
            most = len(self._tasks.joint.graph.nodes) + 1  # with the tag
            self._mark = internals.let_saved_tensors_vary(most)
            return internals.boxed(self._forward)

        run = internals.through_aot_autograd(
            graph,
            inputs,
            partition_fn=partition,
            fw_compiler=compile_forward,
            bw_compiler=lambda *_: internals.boxed(self._backward),
            inference_compiler=compile_inference,
        )
        inputs = ()  # AOTAutograd keeps the functions above, which must not keep the tensors
        return lambda *args: self._without_zero_tangents(run(*args))

    # Planning

    def _specialisation(self, inputs: Sequence[Any]) -> Specialisation:
        # Read at every call, since Dynamo reuses a graph for another model of the same kind.
        setting = self._setting if self._pinned else chosen_memory() or self._setting
        trained = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
        held = [x.nbytes for x in trained if x.is_leaf and x.grad is not None]
        return Specialisation(setting, sum(held) * self._tasks.joint.trains, self._arriving)

    def _program(self, specialisation: Specialisation) -> EmittedGraphs:
        if not isinstance(
            specialisation.setting, int
        ):  # only a budget cares what else is in memory
            specialisation = Specialisation(specialisation.setting, 0, frozenset())
        with self._planning:
            if specialisation not in self._programs:
                self._programs[specialisation] = self._plan(specialisation)
            return self._programs[specialisation]

    def _plan(self, specialisation: Specialisation) -> EmittedGraphs:
        if isinstance(specialisation.setting, int):
            self._require_whole("a memory budget")
            self._tasks.joint.require_fixed_shapes()
        tasks = self._tasks.given(specialisation.held_bytes, specialisation.arriving)
        with progress("Planning") as advance:
            schedule = choose(tasks, specialisation.setting, not self._why_not_whole, advance)
        self._numbered.append(emit(tasks, schedule, number=len(self._numbered)))
        return self._numbered[-1]

    def _require_whole(self, purpose: str) -> None:
        if self._why_not_whole:
            raise Error(f"{purpose} needs {self._why_not_whole}")

    # Running

    def _forward(self, inputs: list[Any]) -> Any:
        specialisation = self._specialisation(inputs)
        program = self._program(specialisation)
        self._setting = specialisation.setting  # it outlasts the block that chose it
        if stops_at_the_plan():
            self._require_whole("the plan of a step")
            tasks = self._tasks.given(specialisation.held_bytes, specialisation.arriving)
            raise Planned(summarise(tasks, program.schedule, specialisation.setting))
        return program.forward.forward(inputs)

    def _backward(self, inputs: list[Any]) -> Any:
        joint = self._tasks.joint
        program = self._numbered[inputs[len(joint.saved_numbers)].shape[1]]
        for position, tangent in enumerate(joint.tangents, len(inputs) - len(joint.tangents)):
            if tangent in joint.optional_tangents:
                if inputs[position] is not None:
                    self._arriving |= {tangent}
            elif inputs[position] is None and joint.has_fixed_shapes:
                like = tangent.meta["val"]
                inputs[position] = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device=like.device
                ).zero_()
        with ExitStack() as stack:  # the casts are in the graph, or there were none
            for device in filter(torch.amp.is_autocast_available, joint.devices):
                stack.enter_context(torch.autocast(device, enabled=False))
            return program.backward.forward(inputs)

    def _without_zero_tangents(self, outputs: Any) -> Any:
        """Stops autograd from making zeros for outputs, such as logits, that get no gradient."""
        if self._tasks.joint.optional_tangents:
            for output in outputs:
                node = getattr(output, "grad_fn", None)
                if node and internals.is_marked(node, self._mark):
                    node.set_materialize_grads(False)
        return outputs
