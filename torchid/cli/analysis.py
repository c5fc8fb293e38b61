"""The parts of an analysis. Each is a thin call of the library; one that fails does not stop the others."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchid
from torchid.cli.arguments import COMMANDS
from torchid.cli.findings import explain, findings
from torchid.cli.preparation import complete, prepare
from torchid.inputs import as_tensor, resolve_device
from torchid.io import MAX_CLASSES, Table, listing
from torchid.progress import progress_bar

_NEIGHBORS = 5


@dataclass
class Analysis:
    """One file's results: the summary, a row for each point, and for each part a function of an Axes."""

    summary: dict[str, Any]
    points: pd.DataFrame
    figures: dict[str, Callable[[Any], Any]] = field(default_factory=dict)


def analyze(path: Path, table: Table, args: Namespace) -> Analysis:
    """Run the command's parts. Raise if none of them can run."""
    run = _Run(path, table, args)
    summary, parts = run.result.summary, COMMANDS[args.command][0]
    with progress_bar(len(parts), "Analysis", None) as bar:
        for part in parts:
            _attempt(part, getattr(run, part), summary)
            bar.update()
        if run.projections:
            _attempt("quality", run.quality, summary)
    if not summary["seconds"]:
        raise ValueError(summary["skipped"][parts[0]])
    summary["findings"] = findings(summary)
    return run.result


def _attempt(part: str, compute: Callable[[], list[str]], summary: dict[str, Any]) -> None:
    """Run one part, and record its notes and time, or why it could not run."""
    start = time.perf_counter()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            notes = compute()
    except Exception as error:
        summary["skipped"][part] = explain(error)
        return
    # Not its subclass ConvergenceWarning: the findings tell of that, without the advice for Python.
    notes += dict.fromkeys(str(w.message) for w in caught if w.category is UserWarning)
    summary["notes"] += [f"{part.capitalize()}: {note}" for note in notes]
    summary["seconds"][part] = round(time.perf_counter() - start, 3)


class _Run:
    """One method for each part, which adds to ``result`` and returns its notes."""

    def __init__(self, path: Path, table: Table, args: Namespace) -> None:
        fits = bool({"map", "tree"} & set(COMMANDS[args.command][0]))
        data = prepare(table, args.standardize, args.seed, fits)
        table, self.gaps, self.sample = data.table, data.gaps, data.sample
        self.weights = ~data.far if data.far.any() else None
        self.X, self.args = table.values, args
        self.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        resolve_device(self.device, torch.empty(0))
        self.labels = None if table.labels is None else table.labels.to_numpy()
        self.projections: dict[str, np.ndarray] = {}
        if (root := getattr(args, "root", None)) is not None and (
            self.labels is None or root not in self.labels
        ):
            classes = [] if table.labels is None else sorted(table.labels.dropna().unique())
            raise ValueError(
                f"--root {root!r} is not a class of the labels: {listing(classes, 12) or 'none'}."
            )

        self.shown_labels = _classes(table, self.sample)
        known = {"row": table.rows, "name": table.names, "label": table.labels}
        points = pd.DataFrame(
            {name: np.asarray(column) for name, column in known.items() if column is not None}
        )
        summary = {
            "file": str(path),
            "n_points": len(self.X),
            "n_features": len(table.columns),
            "n_rows_with_gaps": 0 if self.gaps is None else int(self.gaps.any(1).sum()),
            "n_gaps": 0 if self.gaps is None else int(self.gaps.sum()),
            "far_rows": table.rows[data.far].tolist(),
            "label_column": None if table.labels is None else table.labels.name,
            "columns": table.columns,
            "unused_columns": table.unused,
            "settings": {"standardize": args.standardize, "seed": args.seed, "device": self.device},
            "version": torchid.__version__,
            "notes": table.notes,
            "skipped": {},
            "seconds": {},
        }
        self.result = Analysis(summary, points)

    def dimension(self) -> list[str]:
        X, _, notes = complete(self.X, self.gaps)
        found = torchid.estimate(X, device=self.device, random_state=self.args.seed)
        self.result.summary |= {
            "dimension": float(found.dimension),
            "interval": found.interval.tolist(),
            "plateau": bool(found.plateau),
            "method": found.method,
            "radius": float(found.radius),
            "n_duplicates": int(found.n_duplicates),
            "scales": {name: values.tolist() for name, values in vars(found.scales).items()},
        }
        self.result.figures["dimension"] = found.plot
        return [*notes, *found.notes]

    def segments(self) -> list[str]:
        X, rows, notes = complete(self.X, self.gaps)
        model = torchid.Hidalgo(self.args.segments or "auto", device=self.device, random_state=self.args.seed)
        try:
            model.fit(X)
        except torchid.dimension.TiesError:
            raise ValueError("Too many distances are ties, as on a grid or in data of few values.") from None
        self.result.summary["segments"] = {
            "n_segments": int(model.n_components_),
            "dimensions": model.dimensions_.tolist(),
            "intervals": model.intervals_.tolist(),
            "sizes": np.bincount(model.labels_, minlength=model.n_components_).tolist(),
            "converged": bool(model.converged_),
        }
        if self.shown_labels is not None and self.labels is not None:
            members = (pd.Series(self.labels[rows][model.labels_ == i]) for i in range(model.n_components_))
            self.result.summary["segments"]["classes"] = [part.value_counts().to_dict() for part in members]
        points = self.result.points
        columns = {
            "segment": pd.array(model.labels_, dtype="Int64"),
            "segment_probability": model.probabilities_.max(1),
            "local_dimension": model.dimension_pw_,
        }
        for name, values in columns.items():
            points[name] = pd.Series(values, points.index[rows])

        def draw(ax: Any) -> None:
            # On the map where there is one, so that the two figures can be compared.
            if "map_x" in points:
                model.plot(points[["map_x", "map_y"]].to_numpy()[rows], ax=ax).set(
                    xlabel="map 1", ylabel="map 2"
                )
            else:
                model.plot(X, ax=ax)

        self.result.figures["segments"] = draw
        return notes

    def map(self) -> list[str]:
        model = torchid.ElasticMap(
            self.args.grid, stiffness=self.args.stiffness, device=self.device, random_state=self.args.seed
        )
        self.result.points[["map_x", "map_y"]] = model.fit_transform(self.X, sample_weight=self.weights)
        self._keep("map", model, {"shape": list(self.args.grid)})
        color = "density" if self.shown_labels is None else None
        self.result.figures["map"] = lambda ax: model.plot(
            self.X[self.sample], self.shown_labels, color=color, ax=ax
        )
        return []

    def tree(self) -> list[str]:
        nodes = self.args.nodes or min(30, max(2, len(self.X) // 3))
        model = torchid.PrincipalTree(
            nodes, branching_penalty=self.args.branching_penalty, device=self.device
        )
        model.fit(self.X, sample_weight=self.weights)
        if self.args.root is None:
            root = model.graph_distances().max(1).argmax()
        else:
            centre = np.ma.masked_invalid(self.X[self.labels == self.args.root]).mean(0)
            root = model.nearest_node(centre[None])[0]
        self.result.points["branch"] = model.predict(self.X)
        self.result.points["pseudotime"] = model.pseudotime(self.X, root=int(root))
        shape = {
            "n_nodes": len(model.nodes_),
            "n_branches": len(model.branches_),
            "n_leaves": len(model.leaves_),
        }
        self._keep("tree", model, shape | {"root": int(root), "root_class": self.args.root})
        labels = (
            self.result.points["branch"].to_numpy()[self.sample]
            if self.shown_labels is None
            else self.shown_labels
        )
        self.result.figures["tree"] = lambda ax: model.plot(self.X[self.sample], labels, ax=ax)
        return []

    def _keep(self, part: str, model: Any, summary: dict[str, Any]) -> None:
        self.projections[part] = model.project(self.X[self.sample])
        self.result.summary[part] = summary | {
            "energy": float(model.energy_),
            "converged": bool(model.converged_),
        }

    def quality(self) -> list[str]:
        X = as_tensor(self.X[self.sample]).to(self.device)
        table = torchid.metrics.quality_table(
            X, self.projections, self.shown_labels, _NEIGHBORS, (1, 2, 3, 5, 10), random_state=self.args.seed
        )
        self.result.summary["quality"] = table.to_dict()
        sampled = len(X) + len(self.result.summary["far_rows"]) < len(self.X)
        return [f"The scores, the map's figure and the tree's use a sample of {len(X):,} points."] * sampled


def _classes(table: Table, sample: np.ndarray) -> np.ndarray | None:
    """The labels to draw and score, if there are few enough classes for a legend."""
    if table.labels is None:
        return None
    labels = table.labels.iloc[sample]
    if not 0 < labels.nunique() <= MAX_CLASSES:
        table.notes.append(
            f"The figures and scores leave out the labels: they take 1 to {MAX_CLASSES} classes."
        )
        return None
    if labels.dropna().str.fullmatch(r"0|-?[1-9][0-9]*").all():
        # As numbers, class 10 comes after class 9.
        return np.array([label and int(label) for label in labels], dtype=object)
    return labels.to_numpy()
