"""The functions of scalar expressions, in Triton. Each rounds as the CPU's does."""

from refold.codegen.scalar import COMPARISONS
from refold.codegen.triton.source import Term, TritonSource, type_name
from refold.ir.dtypes import BFLOAT16, BOOL, FLOAT32, UINT8, DType

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "bit_and": "&",
    "bit_or": "|",
    "bit_xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_BUILT_IN = {"select": "where", "absolute": "abs"} | {
    name: name for name in ("floor", "ceil", "sqrt", "fma", "maximum", "minimum")
}
_EXACT_IN_FLOAT32 = {"divide": "div_rn", "sqrt": "sqrt_rn"}  # the defaults are approximations
LIBRARY_NAMES = {"power": "pow"}  # where libdevice's differs from the primitive's


def compute(code: TritonSource, function: str, operands: list[Term], dtype: DType) -> Term:
    """Emits one function of a scalar expression, with a result of type `dtype`.

    The operands are 16-bit floats only in a cast or a selection.
    """
    a, b = operands[0], operands[-1]
    is_float = b.dtype.kind == "f"
    listed = ", ".join(map(str, operands))

    def let(expression: str) -> Term:
        return code.let(expression, dtype, *operands)

    def again(function: str, *operands: Term) -> Term:
        return compute(code, function, list(operands), b.dtype)

    # Triton's bools are integers of one bit.
    if b.dtype == BOOL and function not in ("select", "cast", "bit_and", "bit_or", "bit_xor"):
        wide = [cast(code, x, UINT8) for x in operands]
        result = BOOL if function in COMPARISONS else UINT8
        return cast(code, compute(code, function, wide, result), dtype)
    match function:
        case "cast":
            return cast(code, a, dtype)
        case "reinterpret":
            return let(f"{a}.to({type_name(dtype)}, bitcast=True)")
        case "fma" if not is_float:
            return again("add", again("multiply", a, operands[1]), b)
        case "maximum" | "minimum" if is_float:
            extreme = f"tl.{function}({listed}, tl.PropagateNan.ALL)"
            return let(f"tl.where({a} == {b}, {b}, {extreme})")  # which settles a zero's sign
        case "negative":  # Triton's is 0 - x, which loses the sign of a zero
            return again("multiply", a, code.constant(-1, dtype))
        case "absolute" if dtype.kind == "u":
            return a
        case "divide" if not is_float:
            return _divide_integers(code, a, b)
        case "divide" | "sqrt" if dtype == FLOAT32:
            return let(f"tl.{_EXACT_IN_FLOAT32[function]}({listed})")
        case "shift_right":
            b = again("bit_and", b, code.constant(8 * dtype.itemsize - 1, dtype))
    if function in _OPERATORS:
        return let(f"{a} {_OPERATORS[function]} {b}")
    if function in _BUILT_IN:
        return let(f"tl.{_BUILT_IN[function]}({listed})")
    return let(f"libdevice.{LIBRARY_NAMES.get(function, function)}({listed})")


def _divide_integers(code: TritonSource, a: Term, b: Term) -> Term:
    """Divides, avoiding the divisors 0 and -1, for which the device's result can be undefined."""
    zero, one, minus_one = (code.constant(value, a.dtype) for value in (0, 1, -1))
    special = f"({b} == {zero}) | ({b} == {minus_one})" if a.dtype.kind == "i" else f"{b} == {zero}"
    avoided = code.let(special, BOOL, b)
    quotient = f"{a} // tl.where({avoided}, {one}, {b})"
    return code.let(f"tl.where({avoided}, {a} * {b}, {quotient})", a.dtype, a, b)


def cast(code: TritonSource, x: Term, to: DType) -> Term:
    if x.dtype == to:
        return x
    if BFLOAT16 in (x.dtype, to) and FLOAT32 not in (x.dtype, to):
        return cast(code, cast(code, x, FLOAT32), to)
    if to == BOOL:
        return code.let(f"{x} != {code.constant(0, x.dtype)}", BOOL, x)
    return code.let(f"{x}.to({type_name(to)})", to, x)
