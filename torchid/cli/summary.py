"""From the fits to the numbers that are written: a summary of the file, and a row for each point."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchid import __version__
from torchid.cli.drivers import drivers, lineage_drivers
from torchid.cli.errors import explain
from torchid.cli.findings import findings
from torchid.cli.fitting import Fits, classes
from torchid.cli.preparation import Prepared
from torchid.io import MAX_CLASSES, count, listing

# A feature with this share of the variance leaves the others almost no say in a distance.
_DOMINANT_SHARE = 0.9


def summarize(path: Path, data: Prepared, fits: Fits, args: Namespace) -> tuple[dict[str, Any], pd.DataFrame]:
    """What summary.json and points.csv hold."""
    table, recipe, models = data.table, data.recipe, fits.models
    known = {"row": table.rows, "name": table.names, "label": table.labels}
    points = pd.DataFrame({name: np.asarray(column) for name, column in known.items() if column is not None})
    summary = {
        "file": str(path),
        "fitted_on": fits.origin,
        "n_points": len(points),
        "n_features": len(table.columns),
        "n_components": None if recipe.reduction is None else len(recipe.reduction.axes),
        "n_rows_with_gaps": 0 if data.gaps is None else int(data.gaps.any(1).sum()),
        "n_gaps": 0 if data.gaps is None else int(data.gaps.sum()),
        "far_rows": table.rows[fits.far].tolist(),
        "label_column": None if table.labels is None else table.labels.name,
        "columns": table.columns,
        "unused_columns": table.unused,
        "settings": {
            "standardize": recipe.scale is not None,
            "counts": recipe.reduction is not None,
            "metric": recipe.metric,
            "periodic": recipe.period is not None,
            "groups": args.groups,
            "seed": args.seed,
            "device": data.device,
        },
        "version": __version__,
        "notes": _notes(data, fits),
        "skipped": fits.skipped,
        "failed": {part: explain(error) for part, error in fits.failed.items()},
        "seconds": fits.seconds,
    }
    if "dimension" in models:
        summary |= _dimension(models["dimension"])
    if "segments" in models:
        summary["segments"] = _segments(data, fits, points)
    if "map" in models:
        points[["map_x", "map_y"]] = models["map"].transform(data.flat)
        summary["map"] = {"shape": list(models["map"].lattice_.shape), **_energy(models["map"])}
    if "tree" in models:
        summary["tree"] = _tree(data, fits, points)
    if "quality" in models:
        summary["quality"] = models["quality"].to_dict()
    summary["drivers"] = drivers(data, fits, points)
    if "trends" in models:
        summary["drivers"]["lineage"] = lineage_drivers(models["trends"])
    return summary | {"findings": findings(summary)}, points


def _dimension(found: Any) -> dict[str, Any]:
    return {
        "dimension": float(found.dimension),
        "interval": found.interval.tolist(),
        "lower_bound": bool(found.lower_bound),
        "plateau": bool(found.plateau),
        "method": found.method,
        "radius": float(found.radius),
        "n_duplicates": int(found.n_duplicates),
        "scales": {name: values.tolist() for name, values in vars(found.scales).items()},
    }


def _energy(model: Any) -> dict[str, Any]:
    return {"energy": float(model.energy_), "converged": bool(model.converged_)}


def _segments(data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, Any]:
    model = fits.models["segments"]
    if fits.origin is None:
        index, probabilities = points.index[data.complete[0]], model.probabilities_
    else:
        index = points.index if data.gaps is None else points.index[~data.gaps.any(1)]
        probabilities = model.predict_proba(data.points[index]) if len(index) else model.probabilities_[:0]
    labels = probabilities.argmax(1)
    points["segment"] = pd.Series(labels, index, dtype="Int64")
    points["segment_probability"] = pd.Series(probabilities.max(1), index)
    if fits.origin is None:
        points["local_dimension"] = pd.Series(model.local_dimension_, index)
    summary = {
        "n_segments": int(model.n_components_),
        "probability": float(model.n_components_distribution_[model.n_components_]),
        "dimensions": model.dimensions_.tolist(),
        "intervals": model.intervals_.tolist(),
        "sizes": np.bincount(labels, minlength=model.n_components_).tolist(),
        "converged": bool(model.converged_),
    }
    if classes(data, fits.sample) is not None:
        members = (points["label"][points["segment"] == i] for i in range(model.n_components_))
        summary["classes"] = [labels.value_counts().to_dict() for labels in members]
    return summary


def _tree(data: Prepared, fits: Fits, points: pd.DataFrame) -> dict[str, Any]:
    model, graph = fits.models["tree"], fits.graph
    summary = {"shape": model.shape_, "n_nodes": len(model.nodes_), **_energy(model)}
    if graph is None:
        points["branch"], points["pseudotime"] = pd.Series(dtype="Int64"), np.nan
        return summary | {"n_branches": 0, "n_leaves": 0, "root": None, "root_class": None, "lineages": []}
    times = graph.pseudotime(data.flat, fits.roots)
    points["branch"], points["pseudotime"] = (
        graph.predict(data.flat),
        np.where(np.isinf(times), np.nan, times),
    )
    if len(fits.lineages) > 1:
        points[[f"fate {name}" for name in fits.lineages]] = graph.fate_probabilities(data.flat, fits.roots)
    return summary | {
        "n_branches": len(graph.branches_),
        "n_leaves": len(graph.leaves_),
        "n_pieces": int(graph.n_pieces_),
        "support": None if graph.support_ is None else graph.support_.tolist(),
        "root": int(fits.roots[0]),
        "roots": fits.roots.tolist(),
        "root_class": ", ".join(fits.root_classes) or None,
        "n_unreached": int(np.isinf(times).sum()),
        "lineages": fits.lineages,
    }


def _notes(data: Prepared, fits: Fits) -> list[str]:
    """The file's notes, then each part's. A sentence that two parts share stands once."""
    notes, models = [*data.table.notes, *_far_rows(data, fits), *_dominant_feature(data, fits)], fits.models
    own: dict[str, list[str]] = {
        part: list(models[part].notes_) for part in ("segments", "map", "tree") if part in models
    }
    if "dimension" in models:
        # The segments answer the question that this note of the estimate leaves open.
        asked = [note for note in models["dimension"].notes if "segments" not in own or "Hidalgo" not in note]
        own = {"dimension": asked} | own
    # The findings say that there is no trajectory, and the note above names the far rows.
    told = {note for each in own.values() for note in each if "far_rows_" in note or "no trajectory" in note}
    for part, sentences in own.items() if fits.origin is None else ():
        sentences = [*data.complete[2], *sentences] if part in ("dimension", "segments") else sentences
        notes += [f"{part.capitalize()}: {sentence}" for sentence in sentences if sentence not in told]
        told.update(sentences)
    if data.recipe.metric in ("manhattan", "hamming") and {"map", "tree"} & set(models):
        notes.append(f"The map and the tree use Euclidean distances, not {data.recipe.metric} ones.")
    if data.table.labels is not None and classes(data, fits.sample) is None:
        notes.append(f"The figures and scores leave out the labels: they take 1 to {MAX_CLASSES} classes.")
    if len(fits.few) + len(fits.far) < len(data.order) and "quality" in models:
        notes.append(f"The scores and the still figures use a sample of {len(fits.few):,} points.")
    if len(fits.sample) + len(fits.far) < len(data.order) and set(models) != {"dimension"}:
        notes.append(f"The drivers and the trends use a sample of {len(fits.sample):,} points.")
    return notes + fits.notes


def _far_rows(data: Prepared, fits: Fits) -> list[str]:
    if not len(fits.far):
        return []
    table = data.table
    names = (table.rows if table.names is None else table.names.to_numpy())[fits.far].tolist()
    note = f"The map and the tree leave out {count(len(names), 'far-out row')}: {listing(names)}."
    if data.recipe.reduction is None and isinstance(table.values, np.ndarray):
        medians = pd.DataFrame(table.values[fits.few], dtype=np.float64).median().to_numpy()
        values = table.values[fits.far]
        excess = np.abs(values - medians) / (1 if data.recipe.scale is None else data.recipe.scale)
        row, column = np.unravel_index(np.nan_to_num(excess).argmax(), values.shape)
        note += f" The farthest has {values[row, column]:.6g} in column {table.columns[column]!r},"
        note += f" whose median is {medians[column]:.6g}."
    return [note]


def _dominant_feature(data: Prepared, fits: Fits) -> list[str]:
    values = data.table.values
    if data.points is not values or not isinstance(values, np.ndarray) or values.shape[1] < 3:
        return []
    variances = pd.DataFrame(values[fits.few], dtype=np.float64).var().fillna(0)
    if variances.max() <= _DOMINANT_SHARE * variances.sum():
        return []
    name, share = data.table.columns[variances.argmax()], variances.max() / variances.sum()
    return [
        f"Column {name!r} holds {share:.0%} of the variance, so distances mostly measure it. "
        "If the columns' units differ, pass --standardize."
    ]
