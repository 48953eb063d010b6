"""Explicit vectors and raw pointers for numba.

numba's auto-vectoriser leaves rows of 11 or 45 elements mostly scalar, and its arrays are slow to
compile. A `Vector` is 16 floats on every CPU; LLVM splits it over narrower registers.
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16

_INT32 = ir.IntType(32)
_INDICES = ir.VectorType(_INT32, LANES)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Vector(types.Type):
    """Supports +, - and * with another vector or a number."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class Pointer(types.Type):
    """To floats or to vectors. Supports `p[i]`, `p[i] = x`, `p + i`, and `if p` for not null."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.dtype = item.dtype if isinstance(item, Vector) else item
        super().__init__(f"Pointer({item})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager.lookup(kind.item).get_value_type().as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, _INDICES(lanes))


def _broadcast(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _read(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer, [index]), align=4)


def _write(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(pointer, [index]), align=4)


def _code(body: Callable[..., Any]) -> Callable[..., Any]:
    """numba's code generator for `body(builder, *values)`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = body(builder, *values)
        return context.get_dummy_value() if result is None else result

    return generate


def _lanewise(*operands: Any) -> Any:
    """The signature of an operation on vectors, with numbers converted to the lanes' type."""
    vector = next(kind for kind in operands if isinstance(kind, Vector))
    return vector(*(kind if isinstance(kind, Vector) else vector.dtype for kind in operands))


def _define(
    name: Any, kinds: tuple[Any, ...], signature: Callable[..., Any], body: Callable[..., Any]
) -> None:
    """Give a Python operator a meaning for these kinds of operand, with no function to compile."""

    @infer_global(name)
    class _Typing(AbstractTemplate):
        def generic(self, operands: Any, _: Any) -> Any:
            fits = len(operands) == len(kinds) and all(map(isinstance, operands, kinds))
            return signature(*operands) if fits else None

    lower_builtin(name, *kinds)(_code(body))


def _define_arithmetic(name: str, instruction: str) -> None:
    def body(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(_broadcast(builder, a), _broadcast(builder, b))

    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        _define(getattr(operator, name), kinds, _lanewise, body)
    _define(getattr(operator, f"i{name}"), (Vector, Vector), _lanewise, body)


for _names in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"):
    _define_arithmetic(*_names)
_define(operator.neg, (Vector,), _lanewise, lambda builder, x: builder.fneg(x))
_define(operator.getitem, (Pointer, types.Integer), lambda p, _: p.item(p, types.intp), _read)
_define(
    operator.setitem,
    (Pointer, types.Integer, types.Type),
    lambda p, *_: types.none(p, types.intp, p.item),
    _write,
)
_define(
    operator.add,
    (Pointer, types.Integer),
    lambda p, _: p(p, types.intp),
    lambda builder, p, offset: builder.gep(p, [offset]),
)
_define(bool, (Pointer,), types.boolean, cgutils.is_not_null)


def _as_pointers(addresses: Any, item: Any) -> Any:
    kind = types.NamedUniTuple(Pointer(item), len(addresses), addresses.instance_class)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        target = context.get_value_type(kind.dtype)
        items = [builder.inttoptr(a, target) for a in cgutils.unpack_tuple(builder, values[0])]
        return context.make_tuple(builder, kind, items)

    return kind, generate


@intrinsic
def float_pointers(_: Any, addresses: Any, like: Any) -> Any:
    """A named tuple of addresses as the same tuple of pointers to floats of `like`'s type."""
    kind, generate = _as_pointers(addresses, like)
    return kind(addresses, like), generate


@intrinsic
def vector_pointers(_: Any, addresses: Any, like: Any) -> Any:
    kind, generate = _as_pointers(addresses, Vector(like))
    return kind(addresses, like), generate


@intrinsic
def floats(_: Any, vectors: Any) -> Any:
    """The same memory, lane by lane."""
    return Pointer(vectors.dtype)(vectors), _code(
        lambda builder, p: builder.bitcast(p, p.type.pointee.element.as_pointer())
    )


@intrinsic
def zero(_: Any, like: Any) -> Any:
    """A vector of zeros with the float type of a pointer or a vector."""
    kind = Vector(like.dtype)
    return kind(like), lambda context, *_: context.get_constant_null(kind)


@intrinsic
def lane_numbers(_: Any, like: Any) -> Any:
    """0, 1, 2 and so on, with the float type of a pointer or a vector."""
    kind = Vector(like.dtype)
    return kind(like), lambda context, *_: context.get_value_type(kind)([*map(float, range(LANES))])


@intrinsic
def where_less(_: Any, a: Any, b: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where a < b, and `other` in the rest."""

    def body(builder: Any, *values: Any) -> Any:
        a, b, chosen, other = (_broadcast(builder, value) for value in values)
        return builder.select(builder.fcmp_ordered("<", a, b), chosen, other)

    return _lanewise(a, b, chosen, other), _code(body)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c. The operators never fuse, so rounding does not depend on the optimiser."""

    def body(builder: Any, *values: Any) -> Any:
        vectors = [_broadcast(builder, value) for value in values]
        return _call(builder, f"llvm.fmuladd.{_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    return _lanewise(a, b, c), _code(body)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of a vector's lanes."""

    def body(builder: Any, value: Any) -> Any:
        for step in 8, 4, 2, 1:
            partners = _shuffle(builder, value, value, [lane ^ step for lane in range(LANES)])
            value = builder.fadd(value, partners)
        return builder.extract_element(value, _INT32(0))

    return x.dtype(x), _code(body)


def _totals(builder: Any, row: Callable[[int], Any], first: int = 0, step: int = 1) -> Any:
    """Rows are merged depth first, so that few are in registers at a time."""
    if step == LANES:
        return row(first)
    a, b = (_totals(builder, row, i, 2 * step) for i in (first, first + step))
    own = [lane + LANES * bool(lane & step) for lane in range(LANES)]
    partners = [lane ^ step for lane in own]
    return builder.fadd(_shuffle(builder, a, b, own), _shuffle(builder, a, b, partners))


@intrinsic
def totals(_: Any, vectors: Any) -> Any:
    """A vector whose lane i is `total(vectors[i])`, for a third of the shuffles."""
    return vectors.item(vectors), _code(
        lambda builder, p: _totals(builder, lambda i: _read(builder, p, _INT32(i)))
    )


@intrinsic
def dots(_: Any, vectors: Any, x: Any) -> Any:
    """A vector whose lane i is `total(vectors[i] * x)`."""

    def body(builder: Any, p: Any, x: Any) -> Any:
        return _totals(builder, lambda i: builder.fmul(_read(builder, p, _INT32(i)), x))

    return x(vectors, x), _code(body)


def _inside(builder: Any, block: Any, width: Any) -> Any:
    """Which lanes of a row's `block`-th vector lie within its `width`."""
    left = builder.trunc(builder.sub(width, builder.mul(block, block.type(LANES))), _INT32)
    return builder.icmp_signed("<", _INDICES(list(range(LANES))), _broadcast(builder, left))


def _masked(builder: Any, action: str, row: Any, block: Any) -> tuple[str, Any]:
    vector = ir.VectorType(row.type.pointee, LANES)
    name = f"llvm.masked.{action}.{_suffix(vector)}.p0"
    return name, builder.gep(builder.bitcast(row, vector.as_pointer()), [block])


@intrinsic
def load(_: Any, row: Any, block: Any, width: Any) -> Any:
    """The `block`-th vector of a row of `width` floats, with zeros past its end."""

    def body(builder: Any, row: Any, block: Any, width: Any) -> Any:
        name, address = _masked(builder, "load", row, block)
        vector, mask = address.type.pointee, _inside(builder, block, width)
        return _call(builder, name, vector, address, _INT32(4), mask, vector(None))

    return Vector(row.dtype)(row, types.intp, types.intp), _code(body)


@intrinsic
def store(_: Any, row: Any, block: Any, width: Any, value: Any) -> Any:
    """Write the `block`-th vector of a row of `width` floats, and nothing past its end."""

    def body(builder: Any, row: Any, block: Any, width: Any, value: Any) -> None:
        name, address = _masked(builder, "store", row, block)
        end = builder.mul(builder.add(block, block.type(1)), block.type(LANES))
        # Without AVX-512, a masked store takes AMD's cores twenty times as long as a plain one.
        with builder.if_else(builder.icmp_signed("<=", end, width)) as (whole, partial):
            with whole:
                builder.store(value, address, align=4)
            with partial:
                mask = _inside(builder, block, width)
                _call(builder, name, ir.VoidType(), value, address, _INT32(4), mask)

    return types.none(row, types.intp, types.intp, value), _code(body)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """A hint, which any address may be given."""

    def body(builder: Any, pointer: Any) -> None:
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(_INT32, (0, 3, 1)))

    return types.none(pointer), _code(body)


@intrinsic
def within(_: Any, x: Any, block: Any, width: Any) -> Any:
    """`x` as the `block`-th vector of a row of `width` floats: zero past the row's end."""
    return x(x, types.intp, types.intp), _code(
        lambda builder, x, *row: builder.select(_inside(builder, *row), x, x.type(None))
    )


_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds a float32 to a whole number n, and leaves 2ⁿ's exponent in the lowest bits."""
_LOG_2_HEAD = 355 / 512
"""Short enough for its product with n to be exact."""
_DEGREE = 7


@intrinsic
def reciprocal(_: Any, x: Any) -> Any:
    return x(x), _code(lambda builder, value: builder.fdiv(value.type([1.0] * LANES), value))


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """LLVM's own calls the C library once a lane, which only float64 can afford."""

    def by_library(builder: Any, value: Any) -> Any:
        return _call(builder, f"llvm.exp.{_suffix(value.type)}", value.type, value)

    return x(x), _code(by_library if x.dtype == types.float64 else _by_series)


def _by_series(builder: Any, x: Any) -> Any:
    """2ⁿ · exp(x − n log 2), the second factor from its Taylor series."""

    def constant(value: float) -> Any:
        return x.type([value] * LANES)

    def fma(*values: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.{_suffix(x.type)}", x.type, *values)

    for beyond, limit in ("<", -88.0), (">", 89.0):  # where 2ⁿ is 0 and infinity; a NaN passes
        x = builder.select(builder.fcmp_ordered(beyond, x, constant(limit)), constant(limit), x)
    rounded = fma(x, constant(1 / math.log(2)), constant(_ROUNDER))
    n = builder.fsub(rounded, constant(_ROUNDER))
    rest = fma(n, constant(_LOG_2_HEAD - math.log(2)), fma(n, constant(-_LOG_2_HEAD), x))
    series = constant(1 / math.factorial(_DEGREE))
    for power in reversed(range(_DEGREE)):
        series = fma(series, rest, constant(1 / math.factorial(power)))
    bits = builder.shl(builder.bitcast(rounded, _INDICES), _INDICES([23] * LANES))
    return builder.fmul(series, builder.bitcast(bits, x.type))


FLUSH_DENORMALS = 0x8040
"""x86's flush-to-zero and denormals-are-zero bits. A decayed state is otherwise slow to use."""


@intrinsic
def float_mode(_: Any) -> Any:
    """This thread's floating-point control register on x86, and 0 elsewhere."""

    def body(builder: Any) -> Any:
        slot = cgutils.alloca_once_value(builder, _INT32(0))
        if IS_X86:
            address = builder.bitcast(slot, cgutils.voidptr_t)
            _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
        return builder.load(slot)

    return types.int32(), _code(body)


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    def body(builder: Any, mode: Any) -> None:
        if IS_X86:
            address = builder.bitcast(cgutils.alloca_once_value(builder, mode), cgutils.voidptr_t)
            _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)

    return types.none(types.int32), _code(body)
