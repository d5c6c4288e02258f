"""Writes LLVM IR as text, with structured loops.

An instruction without effects is placed in the outermost scope that has its operands, and only
once. The code therefore needs no optimiser before code generation, which keeps compiling quick.

Sizes, strides and offsets are written as *numbers*. Inside an innermost loop a number is a literal.
Anywhere else it is read from the function's closure, so that all kernels with the same innermost
loops have the same text, and share their machine code.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from refold.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from refold.ir.types import power_of_two

POINTER = DType("ptr", "O", object)
_INT128 = DType("i128", "u", "V16")
LONGEST_ZEROS = 512
NAME = "@function"  # stands for the name of each, which is a hash of its text
_NUMBER = re.compile(r"#(-?\d+)")
# A float of 16 bits is kept as an integer, and is LLVM's own type only while it is converted.
HALF = DType("half", "f", np.float16)
_FLOATS = {HALF: "half", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind in "Ob":
        element = "ptr" if dtype.kind == "O" else "i1"
    else:
        element = _FLOATS.get(dtype, f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int) -> str:
    """A type, as the names of intrinsics spell it."""
    element = f"{'f' if dtype in _FLOATS else 'i'}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"v{lanes}{element}"


def _literal(value: Any, dtype: DType) -> str:
    return _literal_of(value, dtype, value if value else str(value))


@lru_cache(maxsize=1024, typed=True)
def _literal_of(value: Any, dtype: DType, _: object) -> str:
    """Spells a number for LLVM. The last argument only makes the cache tell -0.0 from 0.0."""
    with np.errstate(all="ignore"):
        element = np.asarray(value).astype(dtype)
    if dtype.kind == "b":
        return "true" if element else "false"
    if dtype not in _FLOATS:
        return str(element.view(f"i{dtype.itemsize}"))
    return "0x" + struct.pack(">d", float(element)).hex()


class Register:
    """A scalar, vector or pointer. The operators are those of signed integers and of bools."""

    __slots__ = ("code", "depth", "dtype", "lanes", "name", "type")

    def __init__(
        self, code: Function, name: str, dtype: DType, lanes: int = 1, depth: int = 0
    ) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.depth = depth  # of the scope that it lives in
        self.type = type_name(dtype, lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    @property
    def is_float_zero(self) -> bool:
        return any(_literal(zero, self.dtype) in self.name for zero in (0.0, -0.0))

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def combine(self, opcode: str, other: Register | float) -> Register:
        """Emits a binary instruction or comparison."""
        if not isinstance(other, Register):
            other = self.code.constant(other, self.dtype, self.lanes)
        dtype = BOOL if opcode[1:4] == "cmp" else self.dtype
        return self.code.pure(f"{opcode} {self}, {other.name}", dtype, self.lanes, self, other)

    def convert(self, opcode: str, dtype: DType) -> Register:
        text = f"{opcode} {self} to {type_name(dtype, self.lanes)}"
        return self.code.pure(text, dtype, self.lanes, self)

    def reinterpreted(self, dtype: DType) -> Register:
        """The same bits, as a vector of elements of another size."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.pure(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes, self)

    def upper_product(self, other: Register) -> Register:
        """The upper half of the product of two unsigned 64-bit integers."""
        product = self.convert("zext", _INT128) * other.convert("zext", _INT128)
        return product.combine("lshr", Register(self.code, "64", _INT128)).convert("trunc", INT64)

    def __add__(self, other: Register | int) -> Register:
        if self.dtype == POINTER:  # in bytes
            return self.code.element(self, other, UINT8)
        return self if other == 0 else self.combine("add", other)

    def __sub__(self, other: Register | int) -> Register:
        return self if other == 0 else self.combine("sub", other)

    def __mul__(self, other: Register | int) -> Register:
        return self if other == 1 or self.name == "0" else self.combine("mul", other)

    def __lt__(self, other: Register | int) -> Register:
        return self.combine("icmp slt", other)

    def __ge__(self, other: Register | int) -> Register:
        return self.combine("icmp sge", other)

    def __and__(self, other: Register) -> Register:
        return self.combine("and", other)


@dataclass(frozen=True)
class Local:
    """A mutable variable on the stack, which LLVM moves into a register."""

    address: Register
    dtype: DType
    lanes: int

    def get(self) -> Register:
        text = f"load {type_name(self.dtype, self.lanes)}, {self.address}"
        return self.address.code.effect(text, self.dtype, self.lanes)

    def set(self, value: Register) -> None:
        self.address.code.write(f"store {value}, {self.address}")


@dataclass
class _BasicScope:
    """The instructions of one open scope, with the results of those that can be reused."""

    floor: int  # nothing is lifted out of the scope at this depth
    lines: list[str] = field(default_factory=list)
    known: dict[str, Register] = field(default_factory=dict)


class Closure(NamedTuple):
    """A function, and its first argument: an array of its own address and then these numbers."""

    source: str
    numbers: tuple[int | Closure, ...]


class Function:
    """An LLVM function that is being written. Its first parameter is its closure."""

    def __init__(self, *parameters: DType, returns: str = "void") -> None:
        self.parameters: list[Register] = []
        for dtype in parameters:
            self.add_parameter(dtype)
        self._returns = returns
        self._scopes = [_BasicScope(0)]
        self._declarations: dict[str, None] = {}
        self._cells: list[str] = []
        self._numbers: list[int | Closure] = []
        self._names = 0
        self._loops = 0  # begun so far; a call of a closure counts as one

    def add_parameter(self, dtype: DType) -> Register:
        self.parameters.append(Register(self, f"%p{len(self.parameters)}", dtype))
        return self.parameters[-1]

    def close(self) -> Closure:
        """Ends the function, and moves each number that is not a literal into its closure."""
        parameters = ", ".join(["ptr %closure", *map(str, self.parameters)])
        lines = [*self._declarations, f"define {self._returns} {NAME}({parameters}) nounwind {{"]
        lines += self._cells

        def read(found: re.Match[str]) -> str:
            name = "%" + self._fresh()
            lines.append(f"{name} = load i64, {self._slot(int(found[1]), lines)}")
            return name

        for line in self._scopes[0].lines:
            lines.append(_NUMBER.sub(read, line) if "#" in line else line)
        lines += "ret void" if self._returns == "void" else "unreachable", "}"
        self._scopes.clear()  # its registers refer back to it
        self.parameters.clear()
        return Closure("\n".join(lines), tuple(self._numbers))

    def _slot(self, number: int | Closure, lines: list[str]) -> str:
        """The address of a new place in the closure."""
        self._numbers.append(number)
        name = "%" + self._fresh()
        lines.append(f"{name} = getelementptr i64, ptr %closure, i64 {len(self._numbers)}")
        return f"ptr {name}"

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    # Instructions

    def write(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def effect(self, text: str, dtype: DType, lanes: int = 1) -> Register:
        """Emits an instruction that stays where it is written."""
        result = Register(self, "%" + self._fresh(), dtype, lanes, len(self._scopes) - 1)
        self.write(f"{result.name} = {text}")
        return result

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Register) -> Register:
        """Emits an instruction without effects, once, in the outermost scope that has its
        operands."""
        depth = self._scopes[-1].floor
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        scope = self._scopes[depth]
        if (result := scope.known.get(text)) is None:
            result = Register(self, "%" + self._fresh(), dtype, lanes, depth)
            scope.known[text] = result
            scope.lines.append(f"{result.name} = {text}")
        return result

    def pinned(self, value: Register) -> Register:
        """The same value, such that what is computed from it stays inside the current scope."""
        return Register(self, value.name, value.dtype, value.lanes, len(self._scopes) - 1)

    def opaque(self, vector: Register) -> Register:
        """The same vector on x86, but LLVM cannot regroup the sums that it is part of."""
        text = f'call {vector.type} asm sideeffect "", "=v,0"({vector})'
        return self.effect(text, vector.dtype, vector.lanes)

    def constant(self, value: Any, dtype: DType = INT64, lanes: int = 1) -> Register:
        text = str(value) if dtype is INT64 and type(value) is int else _literal(value, dtype)
        name = text if lanes == 1 else f"splat ({type_name(dtype)} {text})"
        return Register(self, name, dtype, lanes)

    def number(self, value: int) -> Register:
        """A size, stride or offset: a literal in an innermost loop, and elsewhere in the
        closure."""
        return Register(self, f"#{value}", INT64)

    def lifted(self, value: int) -> Register:
        """A number that is read ahead of the enclosing loops, and so is never a literal."""
        return self.pure(f"add i64 0, #{value}", INT64, 1)

    def lifted_float(self, value: float) -> Register:
        """A float32 that is read from the closure, as `lifted` reads an integer."""
        with np.errstate(all="ignore"):
            bits = np.asarray(value).astype(FLOAT32).view(INT32)
        return self.lifted(int(bits)).convert("trunc", INT32).convert("bitcast", FLOAT32)

    def vector(self, values: Sequence[int], dtype: DType) -> Register:
        elements = ", ".join(f"{type_name(dtype)} {_literal(v, dtype)}" for v in values)
        return Register(self, f"<{elements}>", dtype, len(values))

    def cell(self, initial: Register) -> Local:
        """Declares a mutable variable."""
        address = Register(self, "%" + self._fresh(), POINTER)
        self._cells.append(f"{address.name} = alloca {initial.type}")
        cell = Local(address, initial.dtype, initial.lanes)
        cell.set(initial)
        return cell

    def call_text(self, name: str, returns: str, *arguments: Register) -> str:
        """Declares an external function, and returns the text of a call to it."""
        types = ", ".join([argument.type for argument in arguments])
        self._declarations[f"declare {returns} @{name}({types})"] = None
        return f"call {returns} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, *arguments: Register) -> None:
        self.write(self.call_text(name, "void", *arguments))

    def closure(self, callee: Closure) -> Register:
        """The address of another function's closure."""
        return self.effect(f"load ptr, {self._slot(callee, self._scopes[-1].lines)}", POINTER)

    def call_closure(self, closure: Register, *arguments: Register) -> None:
        self._loops += 1
        function = self.effect(f"load ptr, {closure}", POINTER)
        self.write(f"call void {function.name}({', '.join(map(str, (closure, *arguments)))})")

    def evaluate(self, name: str, *arguments: Register) -> Register:
        """Calls a pure function whose result has the type of its last argument."""
        like = arguments[-1]
        return self.pure(
            self.call_text(name, like.type, *arguments), like.dtype, like.lanes, *arguments
        )

    def intrinsic(self, name: str, *arguments: Register) -> Register:
        like = arguments[-1]
        return self.evaluate(f"llvm.{name}.{mangled(like.dtype, like.lanes)}", *arguments)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes, condition, a, b)

    # Vectors

    def splat(self, value: Register, lanes: int) -> Register:
        """Repeats a scalar in every lane."""
        if value.lanes == lanes:
            return value
        if value.is_constant and not value.name.startswith("#"):
            return Register(self, f"splat ({value})", value.dtype, lanes)
        first = self.insert(Register(self, "poison", value.dtype, lanes), value, 0)
        return self.shuffle(first, first, [0] * lanes)

    def insert(self, vector: Register, value: Register, lane: int) -> Register:
        text = f"insertelement {vector}, {value}, i32 {lane}"
        return self.pure(text, vector.dtype, vector.lanes, vector, value)

    def join(self, values: Sequence[Register]) -> Register:
        """Makes a vector of scalars, padded with zeros to a power of two."""
        if len(values) == 1:
            return values[0]
        vector = self.constant(0, values[0].dtype, power_of_two(len(values)))
        for lane, value in enumerate(values):
            vector = self.insert(vector, value, lane)
        return vector

    def widen(self, vector: Register, lanes: int, fill: Any) -> Register:
        """Pads a vector with `fill` to so many lanes."""
        if vector.lanes == lanes:
            return vector
        if vector.lanes == 1:
            return self.insert(self.constant(fill, vector.dtype, lanes), vector, 0)
        fills = self.constant(fill, vector.dtype, vector.lanes)
        return self.shuffle(vector, fills, [min(lane, vector.lanes) for lane in range(lanes)])

    def shuffle(self, a: Register, b: Register, lanes: Sequence[int]) -> Register:
        """The chosen lanes of `a` followed by `b`. A single one, of `a`, is a scalar."""
        if len(lanes) == 1:
            text = f"extractelement {a}, i32 {lanes[0]}"
            return a if a.lanes == 1 else self.pure(text, a.dtype, 1, a)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.pure(f"shufflevector {a}, {b}, {mask}", a.dtype, len(lanes), a, b)

    # Memory. A bool takes a byte.

    def element(self, base: Register, offset: Register | int, dtype: DType) -> Register:
        """The address that lies `offset` elements after `base`."""
        offset = self.constant(offset) if isinstance(offset, int) else offset
        if offset.name == "0":
            return base
        text = f"getelementptr [{dtype.itemsize} x i8], {base}, {offset}"
        return self.pure(text, POINTER, 1, base, offset)

    def zeros(self) -> Register:
        """The address of LONGEST_ZEROS elements of any type, all zero."""
        size = 8 * LONGEST_ZEROS
        self._declarations[f"@zeros = internal global [{size} x i8] zeroinitializer"] = None
        return Register(self, "@zeros", POINTER)

    def load(self, at: Register, dtype: DType, count: int = 1, stable: bool = True) -> Register:
        """Loads `count` elements, padded with zeros to a power of two.

        `stable` memory is not written earlier in the enclosing region, so the load may be lifted
        and shared.
        """
        if dtype == BOOL:
            return self.load(at, UINT8, count, stable).combine("icmp ne", 0)
        text = f"load {type_name(dtype, count)}, {at}, align {dtype.itemsize}"
        loaded = self.pure(text, dtype, count, at) if stable else self.effect(text, dtype, count)
        return self.widen(loaded, power_of_two(count), 0)

    def load_where(self, at: Register, dtype: DType, mask: Register) -> Register:
        """Emits a masked load. Lanes outside the mask are zero, and touch no memory."""
        if dtype == BOOL:
            return self.load_where(at, UINT8, mask).combine("icmp ne", 0)
        # LLVM 22 can drop a mask whose used lanes it knows to be off, so it must not know.
        mask = mask.combine("or", self.load(self.zeros(), BOOL, mask.lanes))
        name = f"llvm.masked.load.{mangled(dtype, mask.lanes)}.p0"
        return self.evaluate(name, at, mask, self.constant(0, dtype, mask.lanes))

    def store(self, at: Register, value: Register, count: int | None = None) -> None:
        """Stores the first `count` lanes, or all of them."""
        if value.dtype == BOOL:
            value = value.convert("zext", UINT8)
        if count and count < value.lanes:
            value = self.shuffle(value, value, range(count))
        self.write(f"store {value}, {at}, align {value.dtype.itemsize}")

    def prefetch(self, at: Register, level: int = 1) -> None:
        """Prefetches an address into that level of the cache."""
        reading, closely, data = (self.constant(flag, INT32) for flag in (0, 4 - level, 1))
        self.call("llvm.prefetch.p0", at, reading, closely, data)

    # Control

    @contextmanager
    def region(self, pinned: bool = True) -> Iterator[None]:
        """Opens a scope. If `pinned`, nothing is lifted out of it."""
        scope = _BasicScope(len(self._scopes) if pinned else self._scopes[-1].floor)
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        self._scopes[-1].lines += scope.lines

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """Runs the block's instructions only if the condition holds."""
        then, after = self._fresh(), self._fresh()
        with self.region(pinned=False):
            self.write(f"br {condition}, label %{then}, label %{after}\n{then}:")
            yield
            self.write(f"br label %{after}\n{after}:")

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Opens an endless loop, and gives the label to `leave` it by."""
        top, after = self._fresh(), self._fresh()
        self._loops += 1
        begun = self._loops
        with self.region(pinned=False):
            self.write(f"br label %{top}\n{top}:")
            yield after
            self.write(f"br label %{top}\n{after}:")
            if self._loops == begun:  # an innermost loop, whose numbers become literals
                self._scopes[-1].lines = ["\n".join(self._scopes[-1].lines).replace("#", "")]

    def leave(self, label: str, condition: Register) -> None:
        """Jumps to the label if the condition holds."""
        onward = self._fresh()
        self.write(f"br {condition}, label %{label}, label %{onward}\n{onward}:")

    def finish(self, value: Register) -> None:
        """Returns the value from the function."""
        self.write(f"ret {value}\n{self._fresh()}:")

    @contextmanager
    def loop(
        self, start: Register | int, stop: Register | int, step: int = 1
    ) -> Iterator[Register]:
        """Counts while below `stop`. Fixed bounds must give at least one iteration."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            with self.region(pinned=False):
                yield self.pinned(self.number(start) if start else self.constant(0))
            return
        fixed = isinstance(start, int) and isinstance(stop, int)
        if isinstance(start, int):
            start = self.number(start) if start else self.constant(0)
        counter = self.cell(start)
        if isinstance(stop, int):
            stop = self.lifted(stop)
        with self.forever() as end:
            at = counter.get()
            if not fixed:
                self.leave(end, at >= stop)
            yield at
            counter.set(at + step)
            if fixed:
                self.leave(end, at + step >= stop)
