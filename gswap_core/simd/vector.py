"""A numba SIMD type with 8 lanes, such as 8 Gaussians or 8 pixels.

A `Vector` holds a fixed number of float32 components in each lane: one for a depth, three for a position. Operators are
elementwise over lanes and components, and broadcast scalars and single components as numpy does. The generated code
uses generic LLVM vectors, which compile to the processor's SIMD instruction set.

No function checks bounds, and arrays must be C-contiguous. A `component_count` argument is an integer literal, or a
tuple or `Vector` of that length.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic as _intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 8

# Type aliases for annotations. Values of these types exist only inside compiled kernels.
type Vector = Any
type Mask = Any
type RowIndices = Any
"""The array row index of each lane."""
type StackArray = Any

_INT32, _INT16 = ir.IntType(32), ir.IntType(16)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(_INT32, LANE_COUNT)
_MASK_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)
_ROW_INDICES_TYPE = types.UniTuple(types.intp, LANE_COUNT)
# Pairs of two-vector shuffle masks that interleave elements, pairs and halves. Each mask is one instruction.
_INTERLEAVE_ELEMENTS = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_INTERLEAVE_PAIRS = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
_INTERLEAVE_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)

intrinsic: Any = _intrinsic(prefer_literal=True)
count_trailing_zeros: Any = numbers.trailing_zeros
count_leading_zeros: Any = numbers.leading_zeros


class _VectorType(types.Type):
    def __init__(self, count: int, is_mask: bool = False) -> None:
        self.count, self.is_mask = count, is_mask
        super().__init__(f"{'Mask' if is_mask else 'Vector'}{count}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(
            manager, numba_type, ir.ArrayType(_MASK_VECTOR if numba_type.is_mask else _FLOAT_VECTOR, numba_type.count)
        )


def _resolve_count(component_count: Any) -> int:
    return component_count.literal_value if isinstance(component_count, types.IntegerLiteral) else component_count.count


def _count_components(numba_type: Any) -> int:
    return numba_type.count if isinstance(numba_type, _VectorType) else 1


def _emit_shuffle(builder: Any, left: Any, right: Any, shuffle_mask: Any) -> Any:
    shuffle_mask = list(shuffle_mask)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(shuffle_mask)), shuffle_mask))


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(_FLOAT_VECTOR(ir.Undefined), scalar, _INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * LANE_COUNT)


def _unpack_components(context: Any, builder: Any, numba_type: Any, value: Any) -> list[Any]:
    """Return one LLVM vector for each component of `value`, which is a `Vector` or a scalar."""
    if isinstance(numba_type, _VectorType):
        return cgutils.unpack_tuple(builder, value)
    return [_emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))]


def _call_llvm_intrinsic(builder: Any, name: str, *vectors: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR] * len(vectors))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32"), vectors
    )


# Elementwise arithmetic and comparison intrinsics.


def _infer_result_type(operand_types: tuple[Any, ...], is_mask: bool = False) -> _VectorType:
    counts = {_count_components(numba_type) for numba_type in operand_types}
    if len(counts - {1}) > 1:
        raise TypeError(f"cannot broadcast {operand_types}")
    return _VectorType(max(counts), is_mask)


def _make_lowering(emit_operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return a numba lowering function that calls `emit_operation(builder, *vectors)` for each component."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [_unpack_components(context, builder, *pair) for pair in zip(signature.args, arguments, strict=True)]
        components = range(signature.return_type.count)
        return cgutils.pack_array(
            builder, [emit_operation(builder, *(operand[k % len(operand)] for operand in operands)) for k in components]
        )

    return generate_code


def _make_elementwise_intrinsic(emit_operation: Callable[..., Any], *operand_types: Any) -> Any:
    return _infer_result_type(operand_types)(*operand_types), _make_lowering(emit_operation)


def _register_binary_operator(function: Any, emit_operation: Callable[..., Any], is_mask: bool = False) -> None:
    def infer_result_type(left: Any, right: Any) -> Any:
        has_vector_operand = isinstance(left, _VectorType) or isinstance(right, _VectorType)
        return _infer_result_type((left, right), is_mask) if has_vector_operand else None

    type_callable(function)(lambda context: infer_result_type)
    for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *operand_types)(_make_lowering(emit_operation))


def _register_unary_operator(function: Any, emit_operation: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda value: value if isinstance(value, _VectorType) else None)
    lower_builtin(function, _VectorType)(_make_lowering(emit_operation))


def _make_arithmetic_emitter(instruction: str) -> Callable[..., Any]:
    # `contract` (fused multiply-add) is the only fast-math flag, so comparisons with NaN remain false.
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=("contract",))


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


def _make_select_emitter(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(symbol, left, right), left, right)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_binary_operator(getattr(operator, _name), _make_arithmetic_emitter(_instruction))
    _register_binary_operator(getattr(operator, "i" + _name), _make_arithmetic_emitter(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _register_binary_operator(getattr(operator, _name), _make_comparison_emitter(_symbol), is_mask=True)
_register_binary_operator(operator.and_, lambda builder, first, second: builder.and_(first, second), is_mask=True)
_register_unary_operator(operator.neg, lambda builder, vector: builder.fneg(vector))
_register_unary_operator(abs, lambda builder, vector: _call_llvm_intrinsic(builder, "fabs", vector))


@intrinsic
def minimum(typing_context: Any, value: Vector, limit: Vector) -> Any:
    """Return the elementwise minimum of `value` and `limit`, or `limit` where `value` is NaN."""
    return _make_elementwise_intrinsic(_make_select_emitter("<"), value, limit)


@intrinsic
def maximum(typing_context: Any, value: Vector, limit: Vector) -> Any:
    """Return the elementwise maximum of `value` and `limit`, or `limit` where `value` is NaN."""
    return _make_elementwise_intrinsic(_make_select_emitter(">"), value, limit)


@intrinsic
def where(typing_context: Any, mask: Mask, if_true: Vector, if_false: Vector) -> Any:
    return _make_elementwise_intrinsic(lambda builder, *vectors: builder.select(*vectors), mask, if_true, if_false)


@intrinsic
def sqrt(typing_context: Any, value: Vector) -> Any:
    return _make_elementwise_intrinsic(lambda builder, vector: _call_llvm_intrinsic(builder, "sqrt", vector), value)


@intrinsic
def floor(typing_context: Any, value: Vector) -> Any:
    return _make_elementwise_intrinsic(lambda builder, vector: _call_llvm_intrinsic(builder, "floor", vector), value)


@intrinsic
def ldexp(typing_context: Any, value: Vector, exponent: Vector) -> Any:
    """Return `value` times 2 to an integral `exponent`. Both `value` and the result must be normal floats."""

    def emit_ldexp(builder: Any, vector: Any, exponent_vector: Any) -> Any:
        shifted = builder.shl(builder.fptosi(exponent_vector, _INT_VECTOR), _INT_VECTOR([23] * LANE_COUNT))
        return builder.bitcast(builder.add(builder.bitcast(vector, _INT_VECTOR), shifted), _FLOAT_VECTOR)

    return _make_elementwise_intrinsic(emit_ldexp, value, exponent)


@intrinsic
def logb(typing_context: Any, value: Vector) -> Any:
    """Return the floor of the base-2 logarithm of a positive `value`."""

    def emit_logb(builder: Any, vector: Any) -> Any:
        biased_exponent = builder.lshr(builder.bitcast(vector, _INT_VECTOR), _INT_VECTOR([23] * LANE_COUNT))
        return builder.sitofp(builder.sub(biased_exponent, _INT_VECTOR([127] * LANE_COUNT)), _FLOAT_VECTOR)

    return _make_elementwise_intrinsic(emit_logb, value)


@intrinsic
def is_any_lane_set(typing_context: Any, mask: Mask) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.extract_value(arguments[0], 0), ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate_code


@intrinsic
def prevent_unrolling(typing_context: Any, counter: Any) -> Any:
    """Return `counter` through inline assembly, which LLVM cannot analyze.

    This prevents the unrolling of a short loop, whose remainder iteration causes a branch misprediction.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.asm(
            ir.FunctionType(arguments[0].type, [arguments[0].type]), "", "=r,0", arguments, side_effect=False
        )

    return counter(counter), generate_code


# Intrinsics that create, concatenate, slice and reduce components.


@intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return a one-component `Vector` of the lane indices 0 to 7."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [_FLOAT_VECTOR(list(range(LANE_COUNT)))])

    return _VectorType(1)(), generate_code


@intrinsic
def make_zeros(typing_context: Any, component_count: Any) -> Any:
    numba_type = _VectorType(_resolve_count(component_count))
    return numba_type(component_count), lambda context, *_: context.get_constant_null(numba_type)


@intrinsic
def concat_components(typing_context: Any, operands: Any) -> Any:
    """Concatenate the components of `operands`, a tuple of `Vector` values and scalars."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(operands, cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        return cgutils.pack_array(
            builder, [vector for pair in pairs for vector in _unpack_components(context, builder, *pair)]
        )

    return _VectorType(sum(map(_count_components, operands)))(operands), generate_code


@intrinsic
def split_components(typing_context: Any, value: Vector) -> Any:
    """Split `value` into a tuple of one-component `Vector` values."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, [vector]) for vector in vectors])

    return types.UniTuple(_VectorType(1), value.count)(value), generate_code


@intrinsic
def slice_components(typing_context: Any, value: Vector, start: Any, component_count: Any) -> Any:
    """Return `component_count` components of `value`, from the literal index `start`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        return cgutils.pack_array(builder, vectors[_resolve_count(start) :][: _resolve_count(component_count)])

    return _VectorType(_resolve_count(component_count))(value, start, component_count), generate_code


@intrinsic
def sum_components(typing_context: Any, value: Vector) -> Any:
    """Return the sum of the components of `value` in each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *addends, result = cgutils.unpack_tuple(builder, arguments[0])
        for vector in addends:
            result = _make_arithmetic_emitter("fadd")(builder, vector, result)
        return cgutils.pack_array(builder, [result])

    return _VectorType(1)(value), generate_code


# Memory access intrinsics.


def _compute_element_address(context: Any, builder: Any, numba_type: Any, value: Any, row: Any, column: Any) -> Any:
    """Return the address of element (`row`, `column`) of a 2D array. A 1D array is treated as one column."""
    assert numba_type.layout == "C" and numba_type.ndim <= 2
    array = context.make_array(numba_type)(context, builder, value)
    start = builder.mul(row, builder.extract_value(array.shape, 1)) if numba_type.ndim == 2 else row
    return builder.gep(array.data, [builder.add(start, column)])


def _cast_to_vector_pointer(builder: Any, address: Any, count: int) -> Any:
    return builder.bitcast(address, ir.VectorType(ir.FloatType(), count).as_pointer())


def _load_bits(builder: Any, address: Any, count: int) -> Any:
    """Load `count` float32 values, or 16-bit integers that are sign-extended and bitcast to float32."""
    if address.type.pointee != _INT16:
        return builder.load(_cast_to_vector_pointer(builder, address, count), align=4)
    half_bits = builder.load(builder.bitcast(address, ir.VectorType(_INT16, count).as_pointer()), align=2)
    return builder.bitcast(builder.sext(half_bits, ir.VectorType(_INT32, count)), ir.VectorType(ir.FloatType(), count))


def _half_to_float(builder: Any, bits: Any) -> Any:
    """Convert the sign-extended `bits` of finite float16 values to float32.

    LLVM's built-in conversion drops lanes when it is combined with a shuffle on AVX-512.
    """
    shifted = builder.shl(builder.bitcast(bits, _INT_VECTOR), _INT_VECTOR([13] * LANE_COUNT))
    fields = builder.bitcast(builder.and_(shifted, _INT_VECTOR([0x8FFFE000] * LANE_COUNT)), _FLOAT_VECTOR)
    return builder.fmul(fields, _FLOAT_VECTOR([2.0**112] * LANE_COUNT))


def _transpose_blocks(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose four `vectors` as two adjacent 4 x 4 matrices."""
    interleaved_top, interleaved_bottom = (
        [_emit_shuffle(builder, vectors[k], vectors[k + 1], shuffle_mask) for shuffle_mask in _INTERLEAVE_ELEMENTS]
        for k in (0, 2)
    )
    return [
        _emit_shuffle(builder, interleaved_top[k], interleaved_bottom[k], shuffle_mask)
        for k in range(2)
        for shuffle_mask in _INTERLEAVE_PAIRS
    ]


def _compute_clamped_index(builder: Any, start: Any, offset: int, count: Any) -> Any:
    index, last = builder.add(start, start.type(offset)), builder.sub(count, count.type(1))
    return builder.select(builder.icmp_signed("<", index, last), index, last)


@intrinsic
def make_row_indices(typing_context: Any, start: int, stop: int) -> Any:
    """Return 8 consecutive row indices from `start`, clamped to `stop - 1`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(
            builder, [_compute_clamped_index(builder, arguments[0], lane, arguments[1]) for lane in range(LANE_COUNT)]
        )

    return _ROW_INDICES_TYPE(types.intp, types.intp), generate_code


@intrinsic
def gather_row_indices(typing_context: Any, indices: Any, rows: RowIndices, column: int) -> Any:
    """Return `indices[rows, column]` as row indices into another array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row_indices = cgutils.unpack_tuple(builder, arguments[1])
        addresses = [
            _compute_element_address(context, builder, indices, arguments[0], row, arguments[2]) for row in row_indices
        ]
        return cgutils.pack_array(
            builder, [context.cast(builder, builder.load(address), indices.dtype, types.intp) for address in addresses]
        )

    return _ROW_INDICES_TYPE(indices, rows, types.intp), generate_code


@intrinsic
def gather_rows(typing_context: Any, array: Any, rows: RowIndices, column: int, component_count: Any) -> Any:
    """Return `array[rows, column : column + component_count]`, with one row in each lane.

    A uint16 `array` is read as float16.
    """
    count = _resolve_count(component_count)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row_indices = cgutils.unpack_tuple(builder, arguments[1])
        addresses = [
            _compute_element_address(context, builder, array, arguments[0], row, arguments[2]) for row in row_indices
        ]
        vectors = []
        for group_start in range(0, count, 4):
            group_size = min(4, count - group_start)
            row_vectors = [
                _load_bits(builder, builder.gep(address, [_INT32(group_start)]), group_size) for address in addresses
            ]
            # A group of fewer than four components is padded by repeating its last component.
            shuffle_mask = [half * group_size + min(k, group_size - 1) for half in range(2) for k in range(4)]
            pairs = [
                _emit_shuffle(builder, row_vectors[lane], row_vectors[lane + 4], shuffle_mask) for lane in range(4)
            ]
            vectors += _transpose_blocks(builder, pairs)[:group_size]
        if array.dtype == types.uint16:
            vectors = [_half_to_float(builder, vector) for vector in vectors]
        return cgutils.pack_array(builder, vectors)

    return _VectorType(count)(array, rows, types.intp, component_count), generate_code


@intrinsic
def scatter_rows(typing_context: Any, array: Any, rows: RowIndices, value: Vector) -> Any:
    """Assign `array[rows] = value`. For duplicate indices in `rows`, the lowest lane's value is stored."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_indices = cgutils.unpack_tuple(builder, arguments[1])
        vectors = cgutils.unpack_tuple(builder, arguments[2])
        for group_start in range(0, len(vectors), 4):
            group = vectors[group_start : group_start + 4]
            pairs = _transpose_blocks(builder, (group * 4)[:4])
            for lane in reversed(range(LANE_COUNT)):
                address = _compute_element_address(
                    context, builder, array, arguments[0], row_indices[lane], row_indices[lane].type(group_start)
                )
                half_offset, pair = lane // 4 * 4, pairs[lane % 4]
                row_vector = _emit_shuffle(builder, pair, pair, range(half_offset, half_offset + len(group)))
                builder.store(row_vector, _cast_to_vector_pointer(builder, address, len(group)), align=4)

    return types.none(array, rows, value), generate_code


@intrinsic
def broadcast_row(typing_context: Any, array: Any, row: int, component_count: Any) -> Any:
    """Return `array[row, :component_count]`, broadcast to all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        columns = [arguments[1].type(column) for column in range(_resolve_count(component_count))]
        scalars = [
            builder.load(_compute_element_address(context, builder, array, arguments[0], arguments[1], k))
            for k in columns
        ]
        return cgutils.pack_array(builder, [_emit_broadcast(builder, scalar) for scalar in scalars])

    return _VectorType(_resolve_count(component_count))(array, types.intp, component_count), generate_code


@intrinsic
def store_lane_sums(typing_context: Any, array: Any, row: int, value: Vector) -> Any:
    """Sum each component of `value` over the lanes, and store the sums in `array[row]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        components = cgutils.unpack_tuple(builder, arguments[2])
        for group_start in range(0, len(components), LANE_COUNT):
            vectors = group = components[group_start : group_start + LANE_COUNT]
            # Each iteration adds pairs of lanes and packs two vectors into one.
            for shuffle_masks in (_INTERLEAVE_ELEMENTS, _INTERLEAVE_PAIRS, _INTERLEAVE_HALVES):
                pairs = [(vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)]
                vectors = [
                    builder.fadd(*(_emit_shuffle(builder, *pair, shuffle_mask) for shuffle_mask in shuffle_masks))
                    for pair in pairs
                ]
            address = _compute_element_address(
                context, builder, array, arguments[0], arguments[1], arguments[1].type(group_start)
            )
            sums = _emit_shuffle(builder, vectors[0], vectors[0], range(len(group)))
            builder.store(sums, _cast_to_vector_pointer(builder, address, len(group)), align=4)

    return types.none(array, types.intp, value), generate_code


@intrinsic
def load_vector(typing_context: Any, array: Any, row: int, column: int, component_count: Any) -> Any:
    """Return `array[row : row + component_count, column : column + 8]`, with one column in each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = [builder.add(arguments[1], arguments[1].type(k)) for k in range(_resolve_count(component_count))]
        addresses = [_compute_element_address(context, builder, array, arguments[0], row, arguments[2]) for row in rows]
        return cgutils.pack_array(
            builder,
            [builder.load(_cast_to_vector_pointer(builder, address, LANE_COUNT), align=4) for address in addresses],
        )

    return _VectorType(_resolve_count(component_count))(array, types.intp, types.intp, component_count), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, row: int, column: int, value: Vector) -> Any:
    """Store `value` in `array` at (`row`, `column`), in the layout that `load_vector` reads."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for k, vector in enumerate(cgutils.unpack_tuple(builder, arguments[3])):
            address = _compute_element_address(
                context, builder, array, arguments[0], builder.add(arguments[1], arguments[1].type(k)), arguments[2]
            )
            builder.store(vector, _cast_to_vector_pointer(builder, address, LANE_COUNT), align=4)

    return types.none(array, types.intp, types.intp, value), generate_code


@intrinsic
def allocate_stack_array(typing_context: Any, element_count: Any, component_count: Any) -> Any:
    """Allocate aligned, uninitialized stack memory for a literal `element_count` of `Vector` values.

    The memory is valid until the calling function returns.
    """
    numba_type = _VectorType(_resolve_count(component_count))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(numba_type), size=_resolve_count(element_count))

    return types.CPointer(numba_type)(element_count, component_count), generate_code


@intrinsic
def prefetch_row(typing_context: Any, array: Any, row: int) -> Any:
    """Prefetch the start of `array[row]` into the CPU cache."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _compute_element_address(context, builder, array, arguments[0], arguments[1], arguments[1].type(0))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)])

    return types.none(array, types.intp), generate_code
