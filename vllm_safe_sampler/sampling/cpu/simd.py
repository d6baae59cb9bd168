"""Vectors and raw pointers for numba.

numba widens every integer to 64 bits and leaves vectorising to luck. A `Vector` is one LLVM vector
of `LANES` numbers, which LLVM splits into the registers that the CPU has. Operators work lane by
lane, integers wrap, and a scalar operand takes the vector's type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 64

# Called from compiled code only, and so spared the time that Python wrappers take to compile.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
native = njit(**_OPTIONS)
inlined = njit(forceinline=True, **_OPTIONS)

malloc = types.ExternalFunction("malloc", types.intp(types.intp))
free = types.ExternalFunction("free", types.void(types.intp))


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _kind(dtype: Any) -> int:
    """Indexes the (float, signed, unsigned) triples below."""
    return 0 if isinstance(dtype, types.Float) else 1 if getattr(dtype, "signed", False) else 2


def _broadcast(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    if isinstance(source, Vector):
        return value
    blank = context.get_value_type(target)(ir.Undefined)
    lane = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(blank, lane, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, LANES)(None))


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple = ()) -> Any:
    """Calls the variant of an LLVM intrinsic that suits the last argument."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    variant = f"llvm.{name}.v{LANES}{args[-1].type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, signature, variant)
    return builder.call(function, args, fastmath=fastmath)


def _define_operator(function: Callable, methods: tuple[str, ...], symbol: str = "") -> None:
    @type_callable(function)
    def infer(context: Any) -> Callable:
        def typer(left: Any, right: Any) -> Vector | None:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean) if symbol else left
            return None

        return typer

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        operands = args[0], _broadcast(context, builder, args[1], other, vector)
        emit = getattr(builder, methods[_kind(vector.dtype)])
        return emit(symbol, *operands) if symbol else emit(*operands)


_define_operator(operator.add, ("fadd", "add", "add"))
_define_operator(operator.sub, ("fsub", "sub", "sub"))
_define_operator(operator.mul, ("fmul", "mul", "mul"))
_define_operator(operator.truediv, ("fdiv",))
_define_operator(operator.and_, ("", "and_", "and_"))
_define_operator(operator.or_, ("", "or_", "or_"))
_define_operator(operator.xor, ("", "xor", "xor"))
_define_operator(operator.lshift, ("", "shl", "shl"))
_define_operator(operator.rshift, ("", "ashr", "lshr"))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _define_operator(
        getattr(operator, _name), ("fcmp_ordered", "icmp_signed", "icmp_unsigned"), _symbol
    )


@type_callable(operator.getitem)
def _infer_lane(context: Any) -> Callable:
    return lambda vector, lane: vector.dtype if isinstance(vector, Vector) else None


@lower_builtin(operator.getitem, Vector, types.Integer)
def _lower_lane(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_element(*args)


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.intp, dtype), lower


@intrinsic
def fetch_and_increment(typing: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], cgutils.intp_t.as_pointer())
        return builder.atomic_rmw("add", counter, cgutils.intp_t(1), "monotonic")

    return types.intp(types.intp), lower


@intrinsic
def load(typing: Any, address: Any, dtype: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=1)

    return Vector(dtype.dtype)(types.intp, dtype), lower


@intrinsic
def store(typing: Any, address: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.intp, vector), lower


@intrinsic
def lane_ids(typing: Any, dtype: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(signature.return_type)(list(range(LANES)))

    return Vector(dtype.dtype)(dtype), lower


@intrinsic
def view(typing: Any, vector: Any, dtype: Any) -> Any:
    """The same bits, as another type of the same width."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), lower


@intrinsic
def convert(typing: Any, vector: Any, dtype: Any) -> Any:
    """Integers, taken as signed, to floats or to wider integers."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit = builder.sitofp if isinstance(dtype.dtype, types.Float) else builder.sext
        return emit(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.dtype)(vector, dtype), lower


@intrinsic
def where(typing: Any, mask: Any, vector: Any, other: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args[:2], _broadcast(context, builder, args[2], other, vector))

    return vector(mask, vector, other), lower


@intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, term: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        operands = [_broadcast(context, builder, *pair, vector) for pair in pairs]
        return _call(builder, "fmuladd", args[0].type, *operands)

    return vector(vector, factor, term), lower


def _reduction(names: tuple[str, ...]) -> Callable:
    """The lanes must hold no NaN."""

    @intrinsic
    def reduce(typing: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            name, lane = names[_kind(vector.dtype)], args[0].type.element
            start = [lane(-0.0)] if name == "fadd" else []
            flags = ("nnan", "nsz", "reassoc") if isinstance(vector.dtype, types.Float) else ()
            return _call(builder, f"vector.reduce.{name}", lane, *start, *args, fastmath=flags)

        return vector.dtype(vector), lower

    return reduce


greatest = _reduction(("fmax", "smax", "umax"))
least = _reduction(("fmin", "smin", "umin"))
total = _reduction(("fadd", "add", "add"))


@intrinsic
def bitmask(typing: Any, mask: Any) -> Any:
    """Bit `i` is set where lane `i` is true."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(LANES))

    return types.int64(mask), lower


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), lower
