"""One graph of Dynamo's: hooked into AOTAutograd, and planned for each specialisation it meets."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refold.errors import Error
from refold.settings import chosen_memory
from refold.torch import internals
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.rescheduling.emit import EmittedGraphs, emit
from refold.torch.rescheduling.hooks import bundle, checking_versions, unbundle
from refold.torch.rescheduling.joint import JointGraph
from refold.torch.rescheduling.lowering import AtenLowering
from refold.torch.rescheduling.names import input_names
from refold.torch.rescheduling.rewrite import rewrite
from refold.torch.rescheduling.tasks import AtenTasks, describe


class Specialisation(NamedTuple):
    """What a plan depends on that can change from call to call without Dynamo's noticing."""

    setting: str | int
    held_bytes: int  # of gradients from earlier steps
    arriving: frozenset[Node]  # the optional tangents that backward has been given before


class CompiledGraph:
    """Stands in for AOTAutograd's partitioner and compilers, and picks a plan at each call."""

    _tasks: AtenTasks

    def __init__(self, setting: str | int, pinned: bool, why_not_entire: str | None) -> None:
        self._setting = setting
        self._pinned = pinned  # by torch.compile's options, which outrank refold.options
        self._why_not_entire = why_not_entire
        self._arriving: frozenset[Node] = frozenset()
        self._programs: dict[Specialisation, EmittedGraphs] = {}
        self._numbered: list[Specialisation] = []  # by the number in a program's tag
        self._planning = Lock()
        self._mark: object = None  # by which its autograd nodes are known

    def compile(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if isinstance(self._setting, int):
            self._require_entire_step("a memory budget")  # before the slow part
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

        def call(*args: Any) -> Any:
            with checking_versions():
                return self._without_zero_tangents(run(*args))

        return call

    # Planning

    def _specialisation(self, inputs: Sequence[Any]) -> Specialisation:
        # Read at every call, since Dynamo reuses a graph for another model of the same kind.
        setting = self._setting if self._pinned else chosen_memory() or self._setting
        held_bytes = 0
        if self._tasks.joint.trains:
            trained = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
            held_bytes = sum(x.nbytes for x in trained if x.is_leaf and x.grad is not None)
        return Specialisation(setting, held_bytes, self._arriving)

    def _program(self, specialisation: Specialisation) -> EmittedGraphs:
        if isinstance(specialisation.setting, str):  # only a budget cares what else is in memory
            specialisation = Specialisation(specialisation.setting, 0, frozenset())
        with self._planning:
            if specialisation not in self._programs:
                self._programs[specialisation] = self._plan(specialisation)
                self._numbered.append(specialisation)
            return self._programs[specialisation]

    def _plan(self, specialisation: Specialisation) -> EmittedGraphs:
        setting = specialisation.setting
        if isinstance(setting, int):
            self._require_entire_step("a memory budget")
            self._tasks.joint.require_fixed_shapes()
        schedule = self._lowering(specialisation).schedule(setting, not self._why_not_entire)
        return emit(self._tasks, schedule, number=len(self._numbered))

    def _lowering(self, specialisation: Specialisation) -> AtenLowering:
        return AtenLowering(self._tasks, specialisation.held_bytes, specialisation.arriving)

    def _require_entire_step(self, purpose: str) -> None:
        if self._why_not_entire:
            raise Error(f"{purpose} needs {self._why_not_entire}")

    # Running

    def _forward(self, inputs: list[Any]) -> Any:
        if not (self._tasks.joint.trains and internals.is_in_a_checkpoint()):
            return self._program_for_call(inputs).forward.forward(inputs)
        # The recomputation may follow another plan. So the checkpoint must see neither how many
        # tensors are saved nor, if it is selective, which operators run.
        with internals.without_dispatch_modes():
            program = self._program_for_call(inputs)
            results = list(program.forward.forward(inputs))
            first = len(self._tasks.joint.outputs)
            saved = slice(first, first + program.saved_tensors)
            results[saved] = [bundle(results[saved])]
        return results

    def _program_for_call(self, inputs: Sequence[Any]) -> EmittedGraphs:
        specialisation = self._specialisation(inputs)
        program = self._program(specialisation)
        self._setting = specialisation.setting  # it outlasts the block that chose it
        if stops_at_the_plan():
            self._require_entire_step("the plan of a step")
            raise Planned(self._lowering(specialisation).plan(self._setting, program.schedule))
        return program

    def _backward(self, inputs: list[Any]) -> Any:
        joint = self._tasks.joint
        tag = len(joint.saved_numbers)
        inputs[tag : tag + 1] = unbundle(inputs[tag])
        specialisation = self._numbered[inputs[tag].shape[1]]
        program = self._programs[specialisation]
        first_tangent = len(inputs) - len(joint.tangents)
        if first_tangent != tag + program.saved_tensors + len(joint.saved_objects):
            raise Error("saved-tensor hooks have mixed the tensors of calls with different plans")
        for position, tangent in enumerate(joint.tangents, first_tangent):
            if tangent in joint.optional_tangents:
                if inputs[position] is not None:
                    self._arriving |= {tangent}
            elif inputs[position] is None and joint.has_fixed_shapes:
                like = tangent.meta["val"]
                inputs[position] = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device=like.device
                ).zero_()
        # If a tangent has come that no plan has space for, this raises before any gradient changes.
        self._program(specialisation._replace(arriving=self._arriving))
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
