"""The functions of scalar expressions, in LLVM instructions. No flag lets LLVM reorder floats."""

from refold.codegen.cpu.builder import HALF, Register
from refold.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from refold.target import CpuTarget

# For floats, signed integers, and unsigned ones or bools.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "bit_and": ("", "and", "and"),
    "bit_or": ("", "or", "or"),
    "bit_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_INTRINSICS = {"absolute": "fabs"} | {n: n for n in ("sqrt", "floor", "ceil", "trunc", "rint")}
_C_NAMES = {"power": "pow"}
_REBIAS = (127 - 15) << 23  # from the exponent of a float16 to that of a float32


def compute(function: str, operands: list[Register], dtype: DType, target: CpuTarget) -> Register:
    """Emits one function of a scalar expression, with a result of type `dtype`.

    The operands have equal lanes, and are 16-bit floats only in a cast or a selection.
    """
    a, b = operands[0], operands[-1]
    code = a.code
    is_float = b.dtype.kind == "f"

    def again(function: str, *operands: Register) -> Register:
        return compute(function, list(operands), b.dtype, target)

    match function:
        case "select":
            return code.select(*operands)
        case "cast":
            return cast(a, dtype, target.converts_halves)
        case "reinterpret":
            return a.convert("bitcast", dtype)
        case "fma" if is_float and target.has_fma:
            return code.intrinsic("fma", *operands)
        case "fma":
            return again("add", again("multiply", a, operands[1]), b)
        case "maximum" | "minimum":
            first, second = (a, b) if function == "maximum" else (b, a)
            # A selection by "less" is one instruction on x86, but two zeros must give `b`.
            if b.is_constant:  # the test of `b` folds away
                order = "less_equal" if is_float and b.is_float_zero else "less"
                chosen, unseen = code.select(again(order, first, second), b, a), b
            else:
                chosen, unseen = code.select(again("less", second, first), a, b), a
            is_nan = again("not_equal", unseen, unseen)
            return code.select(is_nan, unseen, chosen) if is_float else chosen
        case "larger":
            return code.select(again("less", a, b), b, a)
        case "negative" if is_float:
            return code.pure(f"fneg {a}", a.dtype, a.lanes, a)
        case "negative":
            return code.constant(0, a.dtype, a.lanes) - a
        case "absolute" if not is_float:
            return a if a.dtype.kind == "u" else code.select(a < 0, again("negative", a), a)
        case "divide" if not is_float:
            return _divide_integers(a, b)
        case "shift_right":
            b = b.combine("and", 8 * b.dtype.itemsize - 1)
    if function in _OPCODES:
        floats, signed, unsigned = _OPCODES[function]
        return a.combine({"f": floats, "i": signed}.get(a.dtype.kind, unsigned), b)
    if function in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[function], a)
    # What is rare, or float64, goes to the C library a lane at a time.
    name = _C_NAMES.get(function, function)
    if dtype == FLOAT32:
        name += "f"
    each = [[code.shuffle(x, x, [lane]) for x in operands] for lane in range(a.lanes)]
    return code.join([code.evaluate(name, *arguments) for arguments in each])


def _divide_integers(a: Register, b: Register) -> Register:
    """Divides without the processor's traps, on a division by zero and on the lowest number over
    -1."""
    code = a.code
    zero, one = (code.constant(value, a.dtype, a.lanes) for value in (0, 1))
    by_zero = b.combine("icmp eq", 0)
    divisor = code.select(by_zero, one, b)
    if a.dtype.kind == "u":
        return code.select(by_zero, zero, a.combine("udiv", divisor))
    negates = b.combine("icmp eq", -1)
    quotient = a.combine("sdiv", code.select(negates, one, divisor))
    return code.select(by_zero, zero, code.select(negates, zero - a, quotient))


def cast(x: Register, to: DType, converts_halves: bool = False) -> Register:
    """Emits a conversion. For float16 it uses integer instructions, unless `converts_halves`."""
    source = x.dtype
    if source == to:
        return x
    if source in (BFLOAT16, FLOAT16):
        if source == BFLOAT16:
            wide = x.convert("zext", INT32).combine("shl", 16).convert("bitcast", FLOAT32)
        elif converts_halves:
            wide = x.convert("bitcast", HALF).convert("fpext", FLOAT32)
        else:
            wide = _from_half(x)
        return cast(wide, to, converts_halves)
    if to == BFLOAT16:
        return _upper_half(cast(x, FLOAT32))
    if to == FLOAT16:
        x = _round_to_odd(x) if source == FLOAT64 else cast(x, FLOAT32)
        return x.convert("fptrunc", HALF).convert("bitcast", to) if converts_halves else _to_half(x)
    if to == BOOL:
        return x.combine("fcmp une" if source.kind == "f" else "icmp ne", 0)
    signed = source.kind == "i"
    if to.kind == "f":
        if source.kind == "f":
            return x.convert("fpext" if to == FLOAT64 else "fptrunc", to)
        return x.convert("sitofp" if signed else "uitofp", to)
    if source.kind == "f":
        return x.convert("fptosi" if to.kind == "i" else "fptoui", to)
    if source == BOOL or source.itemsize < to.itemsize:
        return x.convert("sext" if signed else "zext", to)
    return x.convert("trunc" if source.itemsize > to.itemsize else "bitcast", to)


def _round_to_odd(x: Register) -> Register:
    """Rounds float64 to float32 such that rounding on to float16 is as good as rounding once.

    Few processors can go there in one step.
    """
    code = x.code
    nearest = x.convert("fptrunc", FLOAT32)
    back = nearest.convert("fpext", FLOAT64)
    overshot = code.intrinsic("fabs", x).combine("fcmp olt", code.intrinsic("fabs", back))
    bits = nearest.convert("bitcast", INT32) - overshot.convert("zext", INT32)
    inexact = x.combine("fcmp one", back).convert("zext", INT32)
    return bits.combine("or", inexact).convert("bitcast", FLOAT32)


def _from_half(x: Register) -> Register:
    """Converts float16 to float32 with integer instructions."""
    code, bits = x.code, x.convert("zext", INT32)
    size, sign = bits.combine("and", 0x7FFF), bits.combine("and", 0x8000).combine("shl", 16)
    moved = size.combine("shl", 13)
    subnormal = size.convert("sitofp", FLOAT32).combine("fmul", 2.0**-24).convert("bitcast", INT32)
    normal = code.select(size >= 0x7C00, moved.combine("or", 0xFF << 23), moved + _REBIAS)
    wide = code.select(size < 0x400, subnormal, normal)
    return wide.combine("or", sign).convert("bitcast", FLOAT32)


def _to_half(x: Register) -> Register:
    """Converts float32 to float16 with integer instructions, rounding a tie to the even one."""
    code, bits = x.code, x.convert("bitcast", INT32)
    size, sign = bits.combine("and", 0x7FFFFFFF), bits.combine("lshr", 16).combine("and", 0x8000)
    odd = size.combine("lshr", 13).combine("and", 1)
    normal = (size + odd + (0xFFF - _REBIAS)).combine("lshr", 13)
    # Beside 0.5, the last place of a float32 is that of a subnormal float16, so adding rounds it.
    beside = size.convert("bitcast", FLOAT32).combine("fadd", 0.5).convert("bitcast", INT32)
    half = code.select(size < _REBIAS + (1 << 23), beside - (126 << 23), normal)
    half = code.intrinsic("smin", half, code.constant(0x7C00, INT32, x.lanes))  # infinity
    half = code.select(x.combine("fcmp uno", x), code.constant(0x7E00, INT32, x.lanes), half)
    return half.combine("or", sign).convert("trunc", FLOAT16)


def _upper_half(x: Register) -> Register:
    """Rounds a float32 to the nearest bfloat16, and a tie to the even one."""
    bits = x.convert("bitcast", INT32)
    rounded = bits + (bits.combine("lshr", 16).combine("and", 1) + 0x7FFF)
    quiet = bits.combine("or", 1 << 22)  # or a NaN could become an infinity
    chosen = x.code.select(x.combine("fcmp uno", x), quiet, rounded)
    return chosen.combine("lshr", 16).convert("trunc", BFLOAT16)
