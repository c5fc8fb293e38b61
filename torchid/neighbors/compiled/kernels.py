"""The CPU's compiled inner loops. Each runs on one thread, without the GIL, and allocates nothing.

Both searches *screen* pairs by a lower bound on their distance, measure those that pass from their
differences, and keep each query's best as *keys*, worst first. A key is a float64 whose upper half holds the
bits of a float32 distance (squared unless Manhattan) and whose lower half holds the point's index.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from torchid.neighbors.compiled.simd import (
    LANES,
    ROWS,
    UNROLL,
    close_pairs,
    insert,
    lowest_bit,
    next_nearest,
    panel_distances,
)

TILE = 128
"""The scan pairs this many rows with as many points, which stay in the cache meanwhile."""
# Added to a key's bits, so that none is a subnormal number, which the CPU may be set to read as 0.
_KEY_OFFSET = 1 << 52
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "nnan"},
    "error_model": "numpy",
    "_nrt": False,
}
_inline = numba.njit(forceinline=True, **_OPTIONS)


class ScreenedRows(NamedTuple):
    """Points or queries, in the order of the search. Row i is ``coordinates[order[i]]``.

    Two rows at a distance r are at most ``gain * r + slack`` apart in ``screened``, with the slack of either.
    Kernels take it as a plain tuple, since a cache that named a class would fail once that is renamed.
    """

    coordinates: np.ndarray
    order: np.ndarray
    screened: np.ndarray
    gain: float
    slack: np.ndarray


def empty_keys(n_rows: int, count: int) -> np.ndarray:
    """Keys of an infinite distance, padded by keys that nothing displaces."""
    row = np.zeros(count + -count % UNROLL, np.int64)
    row[:count] = (0x7F800000 << 32) + _KEY_OFFSET
    return np.tile(row.view(np.float64), (n_rows, 1))


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return numba.njit(nogil=True, **_OPTIONS)(function)


@_inline
def _measure(queries: np.ndarray, i: int, points: np.ndarray, j: int) -> np.float32:
    total = np.float32(0)
    for feature in range(points.shape[1]):
        difference = queries[np.uint64(i), feature] - points[np.uint64(j), feature]
        total += difference * difference
    return total


@_inline
def _key(distance: np.float32, index: int) -> np.float64:
    return np.int64((np.int64(np.float32(distance).view(np.int32)) << 32) + index + _KEY_OFFSET).view(
        np.float64
    )


@_inline
def _worst(keys: np.ndarray, i: int) -> np.float32:
    return np.int32((np.float64(keys[i, 0]).view(np.int64) - _KEY_OFFSET) >> 32).view(np.float32)


@_inline
def _limit(rows: ScreenedRows, i: int, worst: np.float32) -> float:
    """The screened square from which no point is better than row i's worst. Nothing is better than a copy."""
    return (rows.gain * math.sqrt(np.float64(worst)) + rows.slack[i]) ** 2 if worst else 0.0


@_inline
def _scan_offer(
    rows: ScreenedRows, terms: np.ndarray, keys: np.ndarray, i: int, distance: np.float32, index: int
) -> None:
    key = _key(distance, index)
    if key < keys[i, 0]:
        insert((keys, i, key))
        limit = _limit(rows, i, _worst(keys, i))
        terms[0, i] = np.int32(min(limit / 2 + 1, 2.0**31 - 1)) if limit else -2


@_inline
def _read(keys: np.ndarray, i: int, row: int, indices: np.ndarray, worst: np.ndarray) -> None:
    worst[row] = _worst(keys, i)
    for rank in range(indices.shape[1]):
        indices[row, rank] = np.float64(keys[i, indices.shape[1] - rank]).view(np.int64) & 0xFFFFFFFF


@_compiled
def read_keys(keys: np.ndarray, order: np.ndarray, indices: np.ndarray, worst: np.ndarray) -> None:
    """Write each row's worst distance and its other indices, best first, at the row's place in the input."""
    for i in range(len(keys)):
        _read(keys, i, order[i], indices, worst)


@_compiled
def scan(
    query_rows: tuple[Any, ...],
    query_terms: np.ndarray,
    point_rows: tuple[Any, ...],
    point_terms: np.ndarray,
    panels: np.ndarray,
    stages: np.ndarray,
    keys: np.ndarray,
    own: bool,
    size: int,
    first_tile: int,
    first_column: int,
) -> None:
    """Screen ``size`` tiles of queries by int16 products, against all the points.

    If the queries are the points' ``own``, then only against ``size`` tiles from ``first_column``, and each
    product serves both of its points.
    """
    queries, points = ScreenedRows(*query_rows), ScreenedRows(*point_rows)
    n_queries, n_points = len(queries.order), len(points.order)
    for step in range(size if own else -(-n_points // TILE)):
        for tile in range(size):
            top, left = (first_tile + tile) * TILE, (first_column + (tile ^ step) if own else step) * TILE
            for first in range(top, min(top + TILE, n_queries), ROWS):
                for panel in range(max(left, first * own) // LANES, min((left + TILE) // LANES, len(panels))):
                    pairs = close_pairs(
                        (queries.screened, query_terms, first, panels, point_terms, panel, stages)
                    )
                    while pairs:
                        bit = lowest_bit((pairs,))
                        pairs &= pairs - np.uint64(1)
                        i, j = first + bit // LANES, panel * LANES + bit % LANES
                        if i < n_queries and j < n_points and (i < j or not own):
                            query, point = queries.order[i], points.order[j]
                            distance = _measure(queries.coordinates, query, points.coordinates, point)
                            _scan_offer(queries, query_terms, keys, i, distance, point)
                            if own:
                                _scan_offer(queries, query_terms, keys, j, distance, query)


@_compiled
def descend(
    query_rows: tuple[Any, ...],
    point_rows: tuple[Any, ...],
    lows: np.ndarray,
    highs: np.ndarray,
    levels: np.ndarray,
    rows: np.ndarray,
    own: bool,
    projected: bool,
    manhattan: bool,
    keys: np.ndarray,
    scratch: np.ndarray,
    indices: np.ndarray,
    worst: np.ndarray,
) -> tuple[int, int]:
    """Search the tree for each of the rows, nearest box first. Counts the panels read, and those with hits.

    ``lows`` holds the points' panels, then from ``levels[1]`` on the lower corners of the boxes around each
    of those, then of the boxes around 16 boxes, and so on. ``highs`` holds the boxes' upper corners. Of the
    two rows of empty ``keys``, the first is worked in. The results are those of `read_keys`.
    """
    queries, points = ScreenedRows(*query_rows), ScreenedRows(*point_rows)
    root, n_read, n_hit, boxes = len(levels) - 1, 0, 0, lows[levels[1] :]
    for i in rows:
        level, node, limit = root, 0, np.float32(np.inf)
        for place in range(keys.shape[1]):
            keys[0, place] = keys[1, place]
        while level <= root:
            at, n_read = levels[level] - levels[1] + node, n_read + 1
            near = panel_distances((queries.screened, i, boxes, highs, at, manhattan, limit, scratch, level))
            scratch[level, LANES] = 0
            if level == 1:
                # Once the nearest leaf has tightened the limit, sorting the others costs more than it saves.
                lane = next_nearest((scratch, 1, 0)) % LANES
                while near:
                    if scratch[1, lane] < np.float32(limit).view(np.int32):
                        leaf, n_read = node * LANES + lane, n_read + 1
                        found = panel_distances(
                            (queries.screened, i, lows, None, leaf, manhattan, limit, scratch, 0)
                        )
                        found &= ~(np.int64(own and leaf == i // LANES) << i % LANES)
                        if found:
                            n_hit += 1
                            limit = _offer_leaf(queries, points, keys, i, leaf, found, projected, scratch)
                    near &= ~(1 << lane)
                    lane = lowest_bit((near | 1 << LANES,))
                level, node = 2, node // LANES
            while level <= root:
                key = next_nearest((scratch, level, np.int64(scratch[level, LANES])))
                if key & -LANES < np.float32(limit).view(np.int32):
                    scratch[level, LANES] = key + 1
                    level, node = level - 1, node * LANES + key % LANES
                    break
                level, node = level + 1, node // LANES
        _read(keys, 0, queries.order[i], indices, worst)
    return n_read, n_hit


@_inline
def _offer_leaf(
    queries: ScreenedRows,
    points: ScreenedRows,
    keys: np.ndarray,
    i: int,
    leaf: int,
    found: int,
    projected: bool,
    scratch: np.ndarray,
) -> np.float32:
    """Offer row i the points of a leaf whose bits are set in ``found``. Returns its new limit."""
    while found:
        lane = lowest_bit((found,))
        found &= found - 1
        point, distance = (
            points.order[np.uint64(leaf * LANES + lane)],
            np.int32(scratch[0, lane]).view(np.float32),
        )
        if projected:
            distance = _measure(queries.coordinates, queries.order[i], points.coordinates, point)
        insert((keys, 0, _key(distance, point)))
    return np.float32(_limit(queries, i, _worst(keys, 0))) if projected else _worst(keys, 0)


@_compiled
def add_postings(
    scores: np.ndarray,
    ends: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    points: np.ndarray,
    values: np.ndarray,
) -> None:
    """Add to ``scores`` the product of two sparse matrices, each given as its three CSR arrays."""
    for row in range(len(scores)):
        for entry in range(ends[row], ends[row + 1]):
            column, weight = columns[entry], weights[entry]
            for posting in range(np.uint64(starts[column]), np.uint64(starts[column + 1])):
                scores[row, np.uint32(points[posting])] += weight * values[posting]


@_compiled
def split(coordinates: np.ndarray, entries: np.ndarray, size: int, smallest: int) -> None:
    """Put the entries, whose lower halves name rows, in the order of a k-d tree's leaves.

    Each run of ``size`` is halved along its widest feature, and so on down to runs of ``smallest``.
    """
    while size > smallest:
        for low in range(0, len(entries) - size // 2, size):
            high = min(low + size, len(entries))
            feature = _widest(coordinates, entries, low, high)
            for place in range(low, high):
                row = entries[np.uint64(place)] & 0xFFFFFFFF
                bits = np.int64(np.float32(coordinates[np.uint64(row), feature]).view(np.int32))
                entries[np.uint64(place)] = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | row
            _select(entries, low, high, low + size // 2)
        size //= 2


@_inline
def _widest(coordinates: np.ndarray, entries: np.ndarray, low: int, high: int) -> int:
    """The feature along which a sample of the run varies most."""
    best, widest, step = 0, np.float32(-1), max(2, (high - low) // 32)
    for feature in range(coordinates.shape[1]):
        spread = np.float32(0)
        for place in range(low, (low + high) // 2, step):
            one, other = entries[place] & 0xFFFFFFFF, entries[high - 1 - place + low] & 0xFFFFFFFF
            spread += abs(coordinates[np.uint64(one), feature] - coordinates[np.uint64(other), feature])
        if spread > widest:
            best, widest = feature, spread
    return best


@_inline
def _select(entries: np.ndarray, low: int, high: int, rank: int) -> None:
    """Quickselect of distinct entries, whose partition has no branch to guess."""
    while low < rank < high:
        # Of two distinct entries the lesser leaves neither side empty, and so does a median of three.
        a, b = entries[low], entries[high - 1]
        pivot = min(a, b) if high - low == 2 else max(min(a, b), min(max(a, b), entries[(low + high) // 2]))
        middle = low
        for place in range(low, high):
            entry = entries[np.uint64(place)]
            entries[np.uint64(place)] = entries[np.uint64(middle)]
            entries[np.uint64(middle)] = entry
            middle += entry <= pivot
        low, high = (middle, high) if middle <= rank else (low, middle)
