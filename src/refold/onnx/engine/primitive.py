"""A region as one primitive, which ONNX Runtime runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from refold import cache
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.graph import Graph, Node
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.onnx.exporter.builder import GraphBuilder
from refold.onnx.exporter.graph import translate
from refold.onnx.exporter.half import in_half_precision
from refold.onnx.exporter.proto import extra, is_large, to_model
from refold.onnx.exporter.writer import Refusal
from refold.settings import cache_folder
from refold.target import GpuTarget

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


@dataclass(frozen=True)
class EngineOptions:
    """Where and how an engine runs."""

    gpu: int | None = None
    half: bool = False
    threads: int = 1

    @property
    def provider(self) -> str:
        return CPU if self.gpu is None else TENSORRT


def draft_of(body: Graph) -> tuple[GraphBuilder, dict[Node, Refusal]]:
    """Translates an engine's body to ONNX, and returns the model and the nodes that it lacks."""
    inputs = [f"input{number}" for number in range(len(body.parameters))]
    return translate(body, inputs, [f"output{n}" for n in range(len(body.results))], {})


def _binding_arguments(array: Any) -> tuple[str, int, type, tuple[int, ...], int]:
    """An array as ONNX Runtime binds it: device kind and number, element type, shape and
    address."""
    if isinstance(array, np.ndarray):
        return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
    dtype = np.dtype(str(array.dtype).removeprefix("torch."))
    return (
        array.device.type,
        array.device.index or 0,
        dtype.type,
        tuple(array.shape),
        array.data_ptr(),
    )


def _aligned(tensor: Any) -> Any:
    """The tensor, or an aligned copy: a view of the user's, or a slice in a loop, may need one."""
    is_off = not isinstance(tensor, np.ndarray) and tensor.data_ptr() % GpuTarget.alignment
    return tensor.clone() if is_off else tensor


def _wait_for(tensor: Any) -> None:
    """Waits for the work that is queued on a CUDA tensor's stream."""
    if getattr(tensor, "is_cuda", False):
        import torch

        torch.cuda.current_stream(tensor.device).synchronize()


@dataclass(frozen=True, repr=False)
class Engine(HostPrimitive):
    """A region of the graph that ONNX Runtime runs as one host primitive."""

    takes_tensors = True
    body: Graph
    target: EngineOptions

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(result.type for result in self.body.results)

    @property
    def provider(self) -> str:
        return self.target.provider

    def works_for(self, node: Node) -> Sequence[Node]:
        return self.body.nodes

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        outputs = tuple(np.empty(result.shape, result.dtype) for result in self.body.results)
        self.run([np.asarray(array, order="C") for array in arrays], outputs)
        return outputs

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Runs the session on NumPy arrays or PyTorch tensors."""
        session, read = self._session
        binding = session.io_binding()
        targets = outputs
        if self.target.gpu is not None:
            inputs, outputs = (list(map(_aligned, arrays)) for arrays in (inputs, outputs))
            _wait_for(inputs[0] if inputs else outputs[0])  # the provider has a stream of its own
        for bind, prefix, arrays in (
            (binding.bind_input, "input", inputs),
            (binding.bind_output, "output", outputs),
        ):
            for number, array in enumerate(arrays):
                if (name := f"{prefix}{number}") in read:
                    bind(name, *_binding_arguments(array))
        try:
            session.run_with_iobinding(binding)
        except Exception as error:  # its errors have no base of their own
            raise self._failure(error) from error
        for target, output in zip(targets, outputs, strict=True):
            if target is not output:
                target.copy_(output)

    def operations(self, node: Node) -> float:
        return sum(n.op.operations(n) + n.op.multiply_adds(n) for n in self.body.nodes)

    def working_bytes(self, node: Node) -> int:
        return 0  # an engine does not tell; its own memory is outside the plan

    def __repr__(self) -> str:
        return f"Engine({self.target}, {self._digest})"

    @cached_property
    def _digest(self) -> str:
        return cache.key_for(self.body.text(), self.target.half)

    @cached_property
    def _session(self) -> tuple[Any, set[str]]:
        """The session, and the names of its inputs and outputs."""
        runtime = extra("onnxruntime")
        built, _ = draft_of(self.body)
        if self.target.half:
            built = in_half_precision(built)
        provider = self.target.provider
        if provider not in (available := runtime.get_available_providers()):
            raise Error(
                f"ONNX Runtime has no {provider}, only {', '.join(available)}; "
                "install onnxruntime-gpu and TensorRT, or bind to mx.cpu()"
            )
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self.target.threads
        options.log_severity_level = 3  # errors only
        # Native kernels and other engines need the cores as soon as it returns.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        apart: dict[str, Any] = {}

        def store(name: str, array: Array) -> dict[str, str]:
            apart[name] = runtime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))
            return {"location": "memory"}

        model = to_model(built, store if is_large(built) else None).SerializeToString()
        if apart:
            options.add_external_initializers(list(apart), list(apart.values()))
        try:
            session = runtime.InferenceSession(
                model, options, providers=self._providers(), enable_fallback=False
            )
        except Exception as error:
            raise self._failure(error) from error
        if provider not in session.get_providers():
            raise self._failure("the provider is installed, but its libraries did not load")
        return session, {port.name for port in (*built.inputs, *built.outputs)}

    def _providers(self) -> list[tuple[str, dict[str, Any]]]:
        if self.target.gpu is None:
            return [(CPU, {})]
        # TensorRT's provider has no option for TF32; NVIDIA's libraries all heed this variable.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        device = {"device_id": self.target.gpu}
        kept: dict[str, Any] = {}
        if folder := cache_folder():
            # The provider tells engines apart by their names alone, so each gets its own folder.
            path = folder / "tensorrt" / self._digest
            with suppress(OSError):  # a read-only cache costs time, and no more
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
                kept = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(path)}
        return [(TENSORRT, device | kept), (CUDA, device | {"use_tf32": 0})]

    def _failure(self, cause: object) -> Error:
        first, last = (self.body.nodes[end].origin.name for end in (0, -1))
        return Error(f"{self.target.provider} cannot run nodes {first!r} to {last!r}: {cause}")
