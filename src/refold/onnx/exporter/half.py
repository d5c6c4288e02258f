"""Writes half precision into a model. Its inputs and outputs keep their types.

Products and convolutions run in float16, and their results stay so through the operators that
lose nothing by it. Sums, exponentials and normalisations over samples keep float32, as does all
that no product feeds: indices are often floats, and float16 cannot count past 2048.
"""

from dataclasses import replace

from refold.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from refold.onnx.exporter.builder import GraphBuilder, Operation

_SMALLEST_NORMAL = 2.0**-14
_ALL = slice(None)
_FIRST = slice(1)
_PRODUCTS = dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "MatMul"], _ALL)
# The operators that follow their inputs into float16, and which of the inputs have to go with them.
_FOLLOWERS = dict.fromkeys(["Add", "Sub", "Clip", "Concat", "Max", "Min", "PRelu"], _ALL)
_FOLLOWERS["BatchNormalization"] = _ALL  # TensorRT takes no mixture of types
_FOLLOWERS |= dict.fromkeys(
    """
    AveragePool Flatten GlobalAveragePool Identity LeakyRelu MaxPool Relu Reshape Resize Sigmoid
    Slice Split Tanh Transpose
    """.split(),  # noqa: SIM905
    _FIRST,
)


def _fits(array: Array) -> bool:
    limit = FLOAT16.highest
    return bool(array.max(initial=0) <= limit and array.min(initial=0) >= -limit)


def in_half_precision(built: GraphBuilder) -> GraphBuilder:
    constants = dict(built.constants)
    operations: list[Operation] = []
    halves: dict[str, str] = {}  # for a tensor of the built graph, its form in float16
    missing: set[str] = set()  # the tensors that so far exist only in that form

    def convert(source: str, target: str, to: DType, origin: str) -> None:
        operations.append(Operation("Cast", (source,), (target,), {"to": to}, to, origin))

    def as_half(name: str, origin: str) -> str:
        if name not in halves:
            halves[name] = built.names.claim(f"{name}/half")
            if name in constants:
                constants[halves[name]] = constants[name].astype(FLOAT16)
            else:
                convert(name, halves[name], FLOAT16, origin)
        return halves[name]

    def as_given(name: str, origin: str) -> str:
        if name in missing:
            missing.remove(name)
            convert(halves[name], name, FLOAT32, origin)
        return name

    def narrowed(operation: Operation) -> tuple[str, ...]:
        """The inputs that the operation takes in float16."""
        which = _PRODUCTS.get(operation.type) or _FOLLOWERS.get(operation.type)
        if which is None or operation.dtype != FLOAT32:
            return ()
        chosen = operation.inputs[which]
        computed = [name for name in chosen if name not in constants]
        follows = bool(computed) and all(name in made_half for name in computed)
        fit = all(_fits(constants[name]) for name in chosen if name in constants)
        if operation.type == "BatchNormalization":  # a variance may also be too small
            variance, epsilon = constants.get(chosen[-1]), operation.attributes["epsilon"]
            fit &= variance is not None and variance.min(initial=1) + epsilon >= _SMALLEST_NORMAL
        return chosen if fit and (follows or operation.type in _PRODUCTS) else ()

    made_half: set[str] = set()
    for operation in built.operations:
        chosen, outputs = narrowed(operation), operation.outputs
        inputs = [
            as_half(name, operation.origin) if name in chosen else as_given(name, operation.origin)
            for name in operation.inputs
        ]
        if chosen:
            halves.update((name, built.names.claim(f"{name}/half")) for name in outputs)
            missing.update(outputs)
            made_half.update(outputs)
            outputs = tuple(halves[name] for name in outputs)
        operations.append(operation._replace(inputs=tuple(inputs), outputs=outputs))
    read = {as_given(port.name, port.name) for port in built.outputs}
    read.update(name for operation in operations for name in operation.inputs)
    kept = {name: array for name, array in constants.items() if name in read}
    return replace(built, operations=operations, constants=kept)
