"""Symbol files: JSON in the dialects of MXNet 0.8, 0.9 to 0.11, and 1.0 on."""

import base64
import itertools
import json
import math
from typing import Any, NamedTuple

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.messages import listing
from refold.mx.formats import limits
from refold.mx.formats.files import PARAMS_MAGIC, FileName, reading, writing
from refold.mx.formats.limits import require_at_most
from refold.mx.graph.missing import Missing, missing_operator
from refold.mx.graph.nodes import UNDERSCORED_KEYS, Net, Output, SymbolNode, post_order, stored_key
from refold.mx.ops.attributes import read, spell
from refold.mx.ops.registry import OPERATORS

_WRITTEN_VERSION = 10901
_UNSTATED_VERSION = 800
_STATES_LISTED_SINCE = 900
_LAST_AXIS_SINCE = 905  # before it, argmax and argmin took axis=-1 to mean all axes

_VALUE = "__value__"  # an absorbed weight, as its dtype, its sizes and its bytes in base64
_SUBGRAPHS = "subgraphs"  # a field of a node in a file, and as JSON an attribute of its operator
_OUTPUT_COUNTS = ("num_outputs", "sections")  # the attributes that set how many outputs there are

_Edge = tuple[int, int]  # a node's number, and which of its outputs


class _Record(NamedTuple):
    op: str
    name: str
    attrs: dict[str, str]
    inputs: list[_Edge]
    subgraphs: Any


def load(name: FileName) -> list[Output]:
    with reading(name) as file:
        content = file.read()
        if content.startswith((PARAMS_MAGIC, b"PK")):
            raise Error("it is a parameter file or an archive; parameters are loaded by mx.nd.load")
        try:
            return from_json(content.decode(json.detect_encoding(content)))
        except UnicodeDecodeError as error:
            raise Error(f"it is not UTF-8 or UTF-16 text (at byte {error.start})") from None


def from_json(text: str) -> list[Output]:
    document = _parse(text.removeprefix("\ufeff"))
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        raise Error("the JSON is not a symbol: it has no list of 'nodes'")
    count, version = len(document["nodes"]), _version(document)
    require_at_most(count, limits.MOST_NODES, "nodes")
    records = [_record(node, number, count) for number, node in enumerate(document["nodes"])]
    if not (heads := _edges(document.get("heads"), count, "'heads'")):
        raise Error("the symbol has no outputs in 'heads'")
    order = post_order([n for n, _ in heads], lambda i: [n for n, _ in records[i].inputs])
    ports_read = dict(sorted([*heads, *[edge for record in records for edge in record.inputs]]))
    outputs: dict[int, list[Output]] = {}

    def follow(number: int, port: int) -> Output:
        if number not in outputs:
            raise Error(f"node {records[number].name!r} depends on itself")
        if not 0 <= port < len(outputs[number]):
            raise Error(f"node {records[number].name!r} has no output {port}")
        return outputs[number][port]

    values = 0
    for number in order:
        inputs = [follow(*edge) for edge in records[number].inputs]
        outputs[number] = _node(records[number], inputs, ports_read[number] + 1, version).outputs
        values += len(outputs[number])
        require_at_most(values, limits.MOST_VALUES, "values or more")
    return [follow(*edge) for edge in heads]


def _parse(text: str) -> Any:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        raise Error(f"the JSON is {'truncated' if cut else 'not valid'}: {error}") from None
    except (RecursionError, ValueError):
        raise Error("the JSON is not a symbol: it nests too deeply or has a huge number") from None
    level = [document]
    for _ in range(limits.MOST_NESTING):
        containers = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = [x for items in containers for x in items if isinstance(x, dict | list)]
    if level:
        raise Error(f"the JSON nests too deeply: the limit is {limits.MOST_NESTING} levels")
    return document


def _version(document: dict[str, Any]) -> int:
    match document.get("attrs"):
        case {"mxnet_version": [_, int(version)]}:
            return version
    return _UNSTATED_VERSION


def _record(node: Any, number: int, count: int) -> _Record:
    match node:
        case {"op": str(op), "name": str(name)}:
            attrs: dict[str, str] = {}
            for key in ("param", "attr", "attrs"):
                if not isinstance(found := node.get(key) or {}, dict):
                    raise Error(f"{key!r} of node {name!r} must be a JSON object")
                attrs.update((attribute, spell(value)) for attribute, value in found.items())
            inputs = _edges(node.get("inputs", []), count, f"the inputs of node {name!r}")
            try:
                "".join([op, name, *attrs, *attrs.values()]).encode()
            except UnicodeEncodeError:
                raise Error(f"node {number} holds half of a UTF-16 surrogate pair") from None
            return _Record(op, name, attrs, inputs, node.get(_SUBGRAPHS))
    raise Error(f"node {number} needs an 'op' and a 'name'")


def _edges(edges: Any, count: int, what: str) -> list[_Edge]:
    if not isinstance(edges, list):
        raise Error(f"{what} must be a list")
    found = []
    for edge in edges:
        match edge:
            case [int(number), int(port), *_] if 0 <= number < count:
                found.append((number, port))
            case _:
                raise Error(f"{str(edge)[:40]} in {what} is not an output of one of {count} nodes")
    return found


def _node(record: _Record, inputs: list[Output], ports: int, version: int) -> SymbolNode:
    """Builds a node from its record. `ports` is the least number of outputs that the file shows it
    to have."""
    if record.op == "null":
        attrs = {key: text for key, text in record.attrs.items() if key != _VALUE}
        return SymbolNode(
            None, record.name, attrs, _decoded(record) if _VALUE in record.attrs else None
        )
    stated = [_number(record.attrs[key]) for key in _OUTPUT_COUNTS if key in record.attrs]
    most = max([ports, *stated])
    require_at_most(most, limits.MOST_OUTPUTS, f"outputs at node {record.name!r}")
    if record.op not in OPERATORS:
        return _stand_in(record, inputs, ports)
    op = OPERATORS[record.op]
    # MXNet itself refuses the hints that some vendors' builds wrote.
    attrs = {key: text for key, text in record.attrs.items() if not key.startswith("cublas_")}
    for name, (source, _) in zip(op.inputs, inputs, strict=False):
        for key in UNDERSCORED_KEYS:  # weight_lr_mult is the lr_mult of the input called weight
            if (text := attrs.pop(f"{name}_{key}", None)) is not None and source.op is None:
                source.attrs[stored_key(key)] = text
    if _SUBGRAPHS in op.attributes and record.subgraphs is not None:
        attrs[_SUBGRAPHS] = json.dumps(record.subgraphs)
    if op.name in ("sort", "argsort") and "is_ascend_s" in attrs:  # a slip of 2.0.0b1's exporter
        attrs["is_ascend"] = attrs.pop("is_ascend_s")
    if version < _LAST_AXIS_SINCE and op.name in ("argmax", "argmin") and attrs.get("axis") == "-1":
        del attrs["axis"]
    node = SymbolNode(op, record.name, attrs)
    if node.is_unregistered and ports > 1:  # only its definition could name its outputs
        return _stand_in(record, inputs, ports)
    names = node.input_names
    implied = op.states(node.settings) if version < _STATES_LISTED_SINCE else ()
    if missing := [name for name in names[len(inputs) :] if name not in implied]:
        raise node.failure(f"has no input for {listing(missing)}")
    node.connect(inputs)
    return node


def _stand_in(record: _Record, inputs: list[Output], ports: int) -> SymbolNode:
    node = SymbolNode(
        missing_operator(record.op, ports, record.subgraphs), record.name, record.attrs
    )
    node.inputs = tuple(inputs)
    return node


def _number(text: str) -> int:
    """Reads a number. Anything else gives 0, so that the operator refuses it with its own
    message."""
    try:
        return int(read(int, text, ""))
    except Error:
        return 0


def _decoded(record: _Record) -> Array:
    try:
        name, *sizes, data = record.attrs[_VALUE].split(" ")
        stored = np.frombuffer(
            base64.b64decode(data, validate=True), as_dtype(name).dtype.newbyteorder("<")
        )
        if stored.size != math.prod(shape := tuple(map(int, sizes))):
            raise ValueError(f"{stored.size} elements do not fill {shape}")
        return stored.astype(name).reshape(shape)
    except (ValueError, Error) as error:
        raise Error(f"the stored value of {record.name!r} is damaged: {error}") from None


def _encoded(array: Array) -> str:
    data = base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
    return " ".join([array.dtype.name, *map(str, array.shape), data])


def to_json(net: Net) -> str:
    """Writes the net in the dialect of MXNet 1.9.1, a line for each node."""
    numbers = {node: number for number, node in enumerate(net.nodes)}

    def describe(node: SymbolNode) -> str:
        texts = node.attrs if node.value is None else node.attrs | {_VALUE: _encoded(node.value)}
        listed = {key: texts[key] for key in sorted(texts)}
        nested = listed.pop(_SUBGRAPHS) if node.op and _SUBGRAPHS in node.op.attributes else None
        attrs: dict[str, Any] = {"attrs": listed} if listed else {}
        if nested:
            attrs[_SUBGRAPHS] = json.loads(nested)
        if isinstance(node.op, Missing) and node.op.subgraphs is not None:
            attrs[_SUBGRAPHS] = node.op.subgraphs
        updated = node.states
        inputs = [[numbers[i.node], i.port, int(i in updated)] for i in node.inputs]
        op = node.op.name if node.op else "null"
        # MXNet cannot read \u escapes.
        return json.dumps(
            {"op": op, "name": node.name, **attrs, "inputs": inputs}, ensure_ascii=False
        )

    rest = {
        "arg_nodes": [numbers[node] for node in net.nodes if node.op is None],
        "node_row_ptr": [0, *itertools.accumulate(len(node.outputs) for node in net.nodes)],
        "heads": [[numbers[node], port, 0] for node, port in net.heads],
        "attrs": {"mxnet_version": ["int", _WRITTEN_VERSION]},
    }
    nodes = ",\n".join(f"    {describe(node)}" for node in net.nodes)
    fields = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in rest.items())
    return f'{{\n  "nodes": [\n{nodes}\n  ],\n{fields}\n}}'


def save(name: FileName, net: Net) -> None:
    with writing(name) as file:
        file.write(to_json(net).encode())
