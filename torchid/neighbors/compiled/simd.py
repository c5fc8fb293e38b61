"""The vector operations of the compiled kernels, as LLVM code that any CPU's compiler can lower.

Numba's loop vectoriser keeps no block of sums in registers, which these need. A *panel* is a
``(features, 16)`` block of 16 points, so that one vector holds one feature of them all.

Numba's cache watches `kernels.py` alone: change that file whenever you change this one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, ROWS = 16, 4
UNROLL = 4
"""Rows, panels and lists of keys are padded to a multiple of this many columns."""

_INT, _FLOAT = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.FloatType(), LANES)
_FAST = ("contract", "nnan", "nsz")
# With AVX-512 a row's sums fill one register, and four registers are too few to hide an addition's latency.
_INTEGER_CHAINS = 2 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1


class _Code:
    """Writes vector code on the arguments of an intrinsic, whose arrays are contiguous."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder, self.nothing = builder, context.get_dummy_value()
        self.arguments = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def address(self, array: Any, *index: Any) -> Any:
        """The address of ``array[index]``."""
        build, offset = self.builder, ir.IntType(64)(0)
        for axis, size in enumerate(cgutils.unpack_tuple(build, array.shape)):
            place = index[axis] if axis < len(index) else 0
            offset = build.add(
                build.mul(offset, size), offset.type(place) if isinstance(place, int) else place
            )
        return build.gep(array.data, [offset])

    def plus(self, value: Any, number: int) -> Any:
        return self.builder.add(value, value.type(number))

    def load(self, kind: Any, address: Any) -> Any:
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=4, typ=kind)

    def store(self, vector: Any, address: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(address, vector.type.as_pointer()), align=4)

    def extreme(self, comparison: str, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(comparison, a, b), a, b)

    def shuffle(self, vector: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

    def broadcast(self, value: Any) -> Any:
        vector = ir.VectorType(value.type, LANES)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(vector, value, ir.IntType(32)(0)), [0] * LANES)

    def call(self, name: str, result: Any, *operands: Any, **flags: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), operands, **flags
        )

    def bits(self, flags: Any) -> Any:
        return self.builder.zext(self.builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))

    def accumulate(
        self, slots: list[list[Any]], start: Any, stop: Any, terms: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """Add the vectors ``terms(column)`` to chains of slots in turn. Returns the sums."""
        build = self.builder

        def add(a: Any, b: Any) -> Any:
            return build.add(a, b) if a.type == _INT else build.fadd(a, b, flags=_FAST)

        with cgutils.for_range_slice(build, start, stop, stop.type(len(slots))) as (column, _):
            for step, chain in enumerate(slots):
                for slot, term in zip(chain, terms(self.plus(column, step)), strict=True):
                    build.store(add(build.load(slot), term), slot)
        return [functools.reduce(add, map(build.load, parts)) for parts in zip(*slots, strict=True)]

    def zeros(self, kind: Any, n_chains: int, count: int) -> list[list[Any]]:
        return [
            [cgutils.alloca_once_value(self.builder, kind(None)) for _ in range(count)]
            for _ in range(n_chains)
        ]

    def size(self, array: Any, axis: int) -> Any:
        return self.builder.extract_value(array.shape, axis)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make ``write(code, *arguments)`` callable from compiled code as ``write((arguments))``."""

    def decorate(write: Callable[..., Any]) -> Any:
        def typed(typing: Any, arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                code = _Code(context, builder, result(*arguments), cgutils.unpack_tuple(builder, values[0]))
                return write(code, *code.arguments)

            return result(arguments), generate

        return intrinsic(typed)

    return decorate


@_operation(types.uint64)
def close_pairs(
    code: _Code, rows: Any, row_terms: Any, first: Any, panels: Any, panel_terms: Any, panel: Any, stages: Any
) -> Any:
    """A bit for each of 4 rows by 16 points: whether half their squared distance is below either's limit.

    A column is two int16 coordinates, so the sums are exact. The pairs are tested at the end of
    each stage of columns, until none is left. The terms hold the limits, then half squared norms by stage.
    """
    build, pairs = code.builder, ir.VectorType(ir.IntType(16), 2 * LANES)

    def widened(words: Any) -> Any:
        return build.sext(build.bitcast(words, pairs), ir.VectorType(ir.IntType(32), 2 * LANES))

    def products(column: Any) -> list[Any]:
        points, terms = widened(code.load(_INT, code.address(panels, panel, column))), []
        for row in range(ROWS):
            word = build.load(code.address(rows, code.plus(first, row), column))
            # The compiler makes one multiply-add instruction of this.
            both = build.mul(widened(code.broadcast(word)), points)
            terms.append(build.add(*(code.shuffle(both, list(range(odd, 2 * LANES, 2))) for odd in (0, 1))))
        return terms

    def terms(part: Any) -> tuple[Any, list[Any]]:
        each = [build.load(code.address(row_terms, part, code.plus(first, row))) for row in range(ROWS)]
        return code.load(_INT, code.address(panel_terms, part, build.mul(panel, panel.type(LANES)))), list(
            map(code.broadcast, each)
        )

    sums, result = code.zeros(_INT, _INTEGER_CHAINS, ROWS), cgutils.alloca_once_value(build, panel.type(0))
    with cgutils.for_range(build, code.size(stages, 0), start=panel.type(1)) as stage:
        start, stop = (build.load(code.address(stages, code.plus(stage.index, step))) for step in (-1, 0))
        dots, found = code.accumulate(sums, start, stop, products), panel.type(0)
        (halves, row_halves), (limits, row_limits) = terms(stage.index), terms(0)
        for row, dot in enumerate(dots):
            score = build.sub(build.add(row_halves[row], halves), dot)
            close = build.icmp_signed(
                "<", score, code.call("llvm.smax.v16i32", _INT, row_limits[row], limits)
            )
            found = build.or_(found, build.shl(code.bits(close), found.type(LANES * row)))
        build.store(found, result)
        with build.if_then(cgutils.is_null(build, found)):
            stage.do_break()
    return build.load(result)


@_operation(types.int64)
def panel_distances(
    code: _Code,
    rows: Any,
    row: Any,
    lows: Any,
    highs: Any,
    panel: Any,
    manhattan: Any,
    limit: Any,
    out: Any,
    at: Any,
) -> Any:
    """Squared or Manhattan distances from a row to 16 boxes, or to points if ``highs`` is None.

    They go to ``out[at]`` as bits. Returns a bit for each that is below the limit.
    """
    build = code.builder

    def gap(column: Any) -> Any:
        x = code.broadcast(build.load(code.address(rows, row, column)))
        below = build.fsub(code.load(_FLOAT, code.address(lows, panel, column)), x)
        if not hasattr(highs, "shape"):
            return below
        above = build.fsub(x, code.load(_FLOAT, code.address(highs, panel, column)))
        return code.extreme(">", code.extreme(">", below, above), _FLOAT(None))

    def square(column: Any) -> list[Any]:
        return [build.fmul(value := gap(column), value, flags=_FAST)]

    def magnitude(column: Any) -> list[Any]:
        return [code.call("llvm.fabs.v16f32", _FLOAT, gap(column))]

    slot = cgutils.alloca_once(build, _FLOAT)
    with build.if_else(manhattan) as branches:
        for branch, terms in zip(branches, (magnitude, square), strict=True):
            with branch:
                build.store(
                    code.accumulate(code.zeros(_FLOAT, UNROLL, 1), row.type(0), code.size(rows, 1), terms)[0],
                    slot,
                )
    distances = build.load(slot)
    code.store(distances, code.address(out, at))
    return code.bits(build.fcmp_ordered("<", distances, code.broadcast(limit)))


@_operation(types.int64)
def next_nearest(code: _Code, distances: Any, at: Any, least: Any) -> Any:
    """The least key from ``least`` up, else 2^31 or more. A key is a distance's bits, ending in its lane."""
    build = code.builder
    keys = build.and_(code.load(_INT, code.address(distances, at)), _INT([-LANES] * LANES))
    start = build.trunc(least, _INT.element)
    ahead = build.sub(build.or_(keys, _INT(list(range(LANES)))), code.broadcast(start))
    return build.add(
        build.zext(code.call("llvm.vector.reduce.umin.v16i32", start.type, ahead), least.type), least
    )


@_operation(types.void)
def insert(code: _Code, keys: Any, row: Any, key: Any) -> Any:
    """Put a key into a descending row of them, and push out the largest, without a branch to guess."""
    build, kind = code.builder, ir.VectorType(ir.DoubleType(), UNROLL)
    width, key = code.size(keys, 1), code.shuffle(code.broadcast(key), [0] * UNROLL)
    following = cgutils.alloca_once_value(build, kind(None))
    with cgutils.for_range_slice(build, width.type(0), width, width.type(UNROLL)) as (back, _):
        address = code.address(keys, row, build.sub(code.plus(width, -UNROLL), back))
        old = code.load(kind, address)
        lanes = ir.VectorType(ir.IntType(32), UNROLL)(list(range(1, UNROLL + 1)))
        shifted = build.shuffle_vector(old, build.load(following), lanes)
        code.store(code.extreme(">", shifted, code.extreme("<", old, key)), address)
        build.store(old, following)
    return code.nothing


@_operation(types.int64)
def lowest_bit(code: _Code, bits: Any) -> Any:
    """The place of the lowest bit that is set."""
    return code.builder.cttz(bits, cgutils.true_bit)
