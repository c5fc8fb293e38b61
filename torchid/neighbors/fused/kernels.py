# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels. Triton reads annotations as its own types, so only compile-time arguments have them.

Both take float16 ``(batch, rows, width)`` queries and ``(batch, columns, width)`` tables, and sum in float32.
The width is given in eighths, which tells the compiler that every row can be loaded 16 bytes at a time.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_rows", "n_columns", "eighths", "size"])
def block_minima(
    queries,
    table,
    minima,
    n_rows,
    n_columns,
    table_rows,
    eighths,
    size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each row's least score in each block. A program sweeps ``size`` tiles, and keeps their minimum.

    So a block is one place in each of those tiles: it needs no exchange between threads, and adjacent rows of
    the table, which are often neighbours, fall in different blocks.
    """
    width, cloud = eighths * 8, tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end repeat the last, which spares the loads a mask.
    left = queries + (cloud * n_rows + tl.minimum(rows, n_rows - 1))[:, None] * width
    best = tl.full((ROWS, COLUMNS), float("inf"), tl.float32)
    for tile in range(size):
        columns = (tl.program_id(1) * size + tile) * COLUMNS + tl.arange(0, COLUMNS)
        right = table + (cloud * table_rows + tl.minimum(columns, n_columns - 1))[None, :] * width
        scores = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            along = start + tl.arange(0, DEPTH)
            a = tl.load(left + along[None, :], mask=along[None, :] < width, other=0.0)
            b = tl.load(right + along[:, None], mask=along[:, None] < width, other=0.0)
            scores = tl.dot(a, b, scores)
        best = tl.where(columns[None, :] < n_columns, tl.minimum(best, scores), best)
    blocks = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = (cloud * n_rows + rows)[:, None] * (tl.num_programs(1) * COLUMNS) + blocks[None, :]
    tl.store(minima + places, best, mask=rows[:, None] < n_rows)


@triton.jit(do_not_specialize=["n_rows", "n_columns", "eighths", "size", "count"])
def member_scores(
    queries,
    table,
    chosen,
    scores,
    members,
    n_rows,
    n_columns,
    table_rows,
    eighths,
    size,
    count,
    COLUMNS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The columns in each row's ``count`` chosen blocks, and their scores; inf past the table's end."""
    width, row = eighths * 8, tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * MEMBERS + tl.arange(0, MEMBERS)
    wanted = places < count * size
    blocks = tl.load(chosen + row * count + places // size, mask=wanted, other=0)
    columns = (blocks // COLUMNS * size + places % size) * COLUMNS + blocks % COLUMNS
    named = tl.minimum(columns, n_columns - 1)
    right = table + (row // n_rows * table_rows + named)[:, None] * width
    sums = tl.zeros((MEMBERS, DEPTH), tl.float32)
    for start in range(0, width, DEPTH):
        along = start + tl.arange(0, DEPTH)
        a = tl.load(queries + row * width + along, mask=along < width, other=0.0)
        b = tl.load(right + along[None, :], mask=along[None, :] < width, other=0.0)
        sums += a[None, :].to(tl.float32) * b.to(tl.float32)
    found = tl.where(columns < n_columns, tl.sum(sums, 1), float("inf"))
    tl.store(scores + row * count * size + places, found, mask=wanted)
    tl.store(members + row * count * size + places, named, mask=wanted)
