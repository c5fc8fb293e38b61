"""What the report's script draws: columns of values, packed one by one, and the views' outlines."""

import base64
import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from natsort import natsorted

from torchid.cli.fitting import Fits
from torchid.cli.preparation import FEW_ROWS, Prepared, by_variance
from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import as_points
from torchid.io import MAX_CLASSES, as_text

HELD_ROWS, DRAWN_ROWS = 100_000, 20_000
"""The rows that can be found and selected, and those of them that are drawn until they are."""
# With the scripts, the page then stays under 15 MB.
_BUDGET_BYTES = 11_000_000
# Below this many values the features keep five digits, and otherwise two or three.
_PRECISE_VALUES = 2_000_000
# The most values to pack or to gather, which bounds the time.
_MOST_VALUES = 30_000_000
_NAME_CHARACTERS = 4_000_000
_TRENDS = 200
_SCATTER = 0.2  # of an edge


def payload(summary: dict[str, Any], data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, Any]:
    """The page's data. The rows come in random order, so that the first of them are a sample."""
    rows = data.order[:HELD_ROWS]
    held = points.iloc[rows]
    names = held["name"].fillna("") if "name" in held else "row " + held["row"].astype(str)
    content = {
        "rows": len(rows),
        "drawn": min(len(rows), DRAWN_ROWS),
        "names": _packed_text(names.str[: _NAME_CHARACTERS // len(rows)].tolist()),
        "views": _views(data, fits, held, rows),
        "scales": _plain(summary.get("scales")),
        "dimension": summary.get("dimension"),
        "all_features": len(data.told_in[0].columns),
        "logged": data.told_in[1] is not None,
        "labelled": "label" in held,
    }
    leading = [name for kind in summary["drivers"].values() for found in kind.values() for name in found]
    columns, size = [], len(json.dumps(content))
    for column in _columns(data, fits, held, rows, leading):
        size += len(column["data"]) + len(column.get("classes", "")) + len(column["name"]) + 80
        if size > _BUDGET_BYTES:
            break
        columns.append(column)
    content["features"] = sum(column["group"] == "Features" for column in columns)
    if "trends" in fits.models:
        content["trends"] = _trends(fits.models["trends"], leading)
    return content | {"columns": columns}


def _views(data: Prepared, fits: Fits, held: pd.DataFrame, rows: np.ndarray) -> dict[str, Any]:
    views, far = {}, np.isin(rows, fits.far)

    def view(places: np.ndarray, **rest: Any) -> dict[str, Any]:
        x, y = np.where(far[:, None], np.nan, places).T
        return {"x": _numbers(x, 3), "y": _numbers(y, 3), **rest}

    if "map_x" in held:
        views["map"] = view(held[["map_x", "map_y"]].to_numpy())
    if fits.graph is not None:
        layout, places = fits.graph.metro_layout(), fits.graph.transform(data.flat[rows])
        lines, roots = layout[fits.graph.edges_], layout[fits.roots].T.tolist()
        # On the lines themselves the points would hide each other.
        width = _SCATTER * np.median(np.linalg.norm(lines[:, 0] - lines[:, 1], axis=1))
        places = places + width * np.random.default_rng(0).standard_normal(places.shape)
        views["tree"] = view(places, lines=lines.transpose(2, 0, 1).tolist(), roots=roots)
    if not scipy.sparse.issparse(data.points):
        values = data.points[rows] if data.recipe.metric == "precomputed" else data.flat[rows]
        scores = principal_scores(ScaledData(as_points(values[~far], allow_nan=True)), 2)[0].numpy()
        places = np.zeros((len(rows), 2))
        places[~far, : scores.shape[1]] = scores
        views["plane"] = view(places)
    return views


def _columns(
    data: Prepared, fits: Fits, held: pd.DataFrame, rows: np.ndarray, leading: list[str]
) -> Iterator[dict[str, Any]]:
    """All that can be coloured by, from the most to the least wanted."""
    table = data.table
    if table.labels is not None:
        yield {"name": str(table.labels.name), "group": "Labels", **_classes(held["label"])}
    for name, column in held.drop(
        columns=["row", "name", "label", "map_x", "map_y"], errors="ignore"
    ).items():
        if column.notna().any():
            packed = (
                _classes(column) if name in ("segment", "branch") else _numbers(column.to_numpy(float), 3)
            )
            yield {
                "name": str(name).replace("_", " ", name.startswith(("segment", "local"))),
                "group": "Results",
                **packed,
            }
    features = _features(data, fits, rows, leading)
    # The drivers go before the other annotations, of which there may be any number.
    yield from (column for _, column in zip(set(leading), features, strict=False))
    taken = [column.name for column in (table.labels, table.names) if column is not None]
    for name, column in table.annotations.drop(columns=taken, errors="ignore").iloc[rows].items():
        text = as_text(column)
        values = pd.to_numeric(text, errors="coerce")
        measured = values.count() == text.count() and (
            values.nunique() > MAX_CLASSES or (values % 1 > 0).any()
        )
        yield {
            "name": name,
            "group": "Labels",
            **(_numbers(values.to_numpy(float), 4) if measured else _classes(text)),
        }
    yield from features


def _features(data: Prepared, fits: Fits, rows: np.ndarray, leading: list[str]) -> Iterator[dict[str, Any]]:
    if data.recipe.metric == "precomputed":
        return
    n_values = len(rows) * len(data.told_in[0].columns)
    values, names = data.features(rows, every_gene=n_values <= _MOST_VALUES)
    sparse = scipy.sparse.issparse(values)
    position = {name: i for i, name in enumerate(names)}
    order = list(
        dict.fromkeys([*(position[name] for name in leading), *by_variance(values[:FEW_ROWS]).tolist()])
    )
    order = order[: max(len(set(leading)), 2 * _MOST_VALUES // len(rows))]
    width = 3 if (values.nnz if sparse else n_values) <= _PRECISE_VALUES else 2
    values = values.tocsc() if sparse else values
    for start in range(0, len(order), 64):
        block = values[:, order[start : start + 64]]
        for i, column in zip(order[start:], (block.toarray() if sparse else block).T, strict=False):
            yield {"name": names[i], "group": "Features", "place": i, **_numbers(column, width)}


def _trends(trends: Any, leading: list[str]) -> dict[str, Any]:
    """The curves of the drivers, and of the features that their trends explain best."""
    chosen = np.union1d(
        np.flatnonzero(np.isin(trends.features, leading)), np.argsort(-trends.explained)[:_TRENDS]
    )
    curves = [[trends.features[i], _numbers(trends.curves[:, :, i].ravel(), 3)] for i in chosen]
    return {"time": trends.time.tolist(), "lineages": trends.lineages, "curves": curves}


def _numbers(values: np.ndarray, width: int) -> dict[str, Any]:
    """The first ``width`` bytes of each value as a float32, all first bytes first, which compress well."""
    low, high = np.fmin.reduce(values).item(), np.fmax.reduce(values).item()
    # Far from 0, the digits that are kept would all go to what the values have in common.
    offset = float(low) if np.isfinite(high - low) and min(abs(low), abs(high)) > high - low else 0
    with np.errstate(over="ignore"):
        bits = (values - offset if offset else values).astype("<f4").view("<u4") + (
            1 << 31 - 8 * width if width < 4 else 0
        )
    return {
        "data": _packed(bits.view(np.uint8).reshape(-1, 4).T[::-1][:width].tobytes()),
        "width": width,
        "offset": offset,
    }


def _classes(column: pd.Series) -> dict[str, Any]:
    text = as_text(column).str[:200]
    classes = natsorted(text.dropna().unique())
    codes = pd.Categorical(text, classes).codes
    return _numbers(np.where(codes < 0, np.nan, codes), 4) | {"classes": _packed_text(classes)}


def _packed(content: bytes, strategy: int = zlib.Z_RLE) -> str:
    """Numbers have runs but no phrases, and looking only for runs is several times faster."""
    packer = zlib.compressobj(strategy=strategy)
    return base64.b64encode(packer.compress(content) + packer.flush()).decode()


def _packed_text(items: list[str]) -> str:
    return _packed(json.dumps(items).encode(), zlib.Z_DEFAULT_STRATEGY)


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
