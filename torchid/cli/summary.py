"""From the fits to the numbers that are written: a summary of the file, and a row for each point."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchid import __version__
from torchid.cli.findings import findings
from torchid.cli.fitting import Fits
from torchid.cli.preparation import Prepared, complete


def summarize(path: Path, data: Prepared, fits: Fits, args: Namespace) -> tuple[dict[str, Any], pd.DataFrame]:
    """What summary.json and points.csv hold."""
    table, X = data.table, data.table.values
    known = {"row": table.rows, "name": table.names, "label": table.labels}
    points = pd.DataFrame({name: np.asarray(column) for name, column in known.items() if column is not None})
    notes = table.notes + fits.notes
    summary = {
        "file": str(path),
        "n_points": len(X),
        "n_features": len(table.columns),
        "n_rows_with_gaps": 0 if data.gaps is None else int(data.gaps.any(1).sum()),
        "n_gaps": 0 if data.gaps is None else int(data.gaps.sum()),
        "far_rows": table.rows[data.far].tolist(),
        "label_column": None if table.labels is None else table.labels.name,
        "columns": table.columns,
        "unused_columns": table.unused,
        "settings": {"standardize": args.standardize, "seed": args.seed, "device": data.device},
        "version": __version__,
        "notes": notes,
        "skipped": fits.skipped,
        "seconds": fits.seconds,
    }
    if found := fits.models.get("dimension"):
        summary |= {
            "dimension": float(found.dimension),
            "interval": found.interval.tolist(),
            "plateau": bool(found.plateau),
            "method": found.method,
            "radius": float(found.radius),
            "n_duplicates": int(found.n_duplicates),
            "scales": {name: values.tolist() for name, values in vars(found.scales).items()},
        }
        notes += [f"Dimension: {note}" for note in [*complete(data)[2], *found.notes]]
    if model := fits.models.get("segments"):
        summary["segments"] = _segments(model, data, points)
        notes += [f"Segments: {note}" for note in complete(data)[2]]
    if model := fits.models.get("map"):
        points[["map_x", "map_y"]] = model.transform(X)
        summary["map"] = {"shape": list(model.shape), **_energy(model)}
    if model := fits.models.get("tree"):
        if args.root is None:
            root = model.graph_distances().max(1).argmax()
        else:
            root = model.nearest_node(np.ma.masked_invalid(X[table.labels == args.root]).mean(0)[None])[0]
        points["branch"], points["pseudotime"] = model.predict(X), model.pseudotime(X, root=int(root))
        sizes = {"n_nodes": model.nodes_, "n_branches": model.branches_, "n_leaves": model.leaves_}
        summary["tree"] = {name: len(items) for name, items in sizes.items()} | _energy(model)
        summary["tree"] |= {"root": int(root), "root_class": args.root}
    if "quality" in fits.models:
        summary["quality"] = fits.models["quality"].to_dict()
        if len(data.sample) + data.far.sum() < len(X):
            notes.append(f"The scores and figures use a sample of {len(data.sample):,} points.")
    return summary | {"findings": findings(summary)}, points


def _energy(model: Any) -> dict[str, Any]:
    return {"energy": float(model.energy_), "converged": bool(model.converged_)}


def _segments(model: Any, data: Prepared, points: pd.DataFrame) -> dict[str, Any]:
    index = points.index[complete(data)[1]]
    points["segment"] = pd.Series(model.labels_, index, dtype="Int64")
    points["segment_probability"] = pd.Series(model.probabilities_.max(1), index)
    points["local_dimension"] = pd.Series(model.dimension_pw_, index)
    summary = {
        "n_segments": int(model.n_components_),
        "dimensions": model.dimensions_.tolist(),
        "intervals": model.intervals_.tolist(),
        "sizes": np.bincount(model.labels_, minlength=model.n_components_).tolist(),
        "converged": bool(model.converged_),
    }
    if data.classes is not None:
        members = (points["label"][points["segment"] == i] for i in range(model.n_components_))
        summary["classes"] = [labels.value_counts().to_dict() for labels in members]
    return summary
