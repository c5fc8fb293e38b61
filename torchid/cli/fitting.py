"""The fits of one file. Each is a call of the library, with its defaults for what the user did not set."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchid.cli.arguments import COMMANDS
from torchid.cli.errors import explain, is_refusal
from torchid.cli.preparation import FEW_ROWS, SAMPLE_ROWS, Prepared
from torchid.dimension import Estimate, estimate
from torchid.elastic.graphs import PrincipalGraph
from torchid.elastic.maps import ElasticMap
from torchid.inputs import as_tensor
from torchid.io import MAX_CLASSES, as_text, listing
from torchid.metrics import quality_table
from torchid.mixture import Hidalgo
from torchid.progress import progress_bar


@dataclass
class Fits:
    """By part: what was fitted and how long that took, or why it was ``skipped``, or how it ``failed``.

    ``origin`` is the file that a saved fit was made on. ``roots`` are the nodes where pseudotime starts, at
    the ``root_classes``. ``sample`` and ``few`` are random rows that are not ``far``.
    """

    models: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, Exception] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origin: str | None = None
    roots: Any = None
    root_classes: list[str] = field(default_factory=list)
    lineages: list[str] = field(default_factory=list)
    far: Any = None
    sample: Any = None
    few: Any = None

    @property
    def graph(self) -> Any:
        """The principal graph, if the data have a trajectory."""
        model = self.models.get("tree")
        return model if model is not None and model.shape_ != "none" else None

    def attempt(self, part: str, compute: Callable[..., Any], data: Prepared, args: Namespace) -> None:
        """Run one part. Its warnings become notes."""
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                self.models[part] = compute(data, args, self)
        except Exception as error:
            if is_refusal(error):
                self.skipped[part] = explain(error)
            else:
                self.failed[part] = error
            return
        # Not its subclass ConvergenceWarning: the findings tell of that, without the advice for Python.
        notes = dict.fromkeys(str(w.message) for w in caught if w.category is UserWarning)
        self.notes += [f"{part.capitalize()}: {note}" for note in notes]
        self.seconds[part] = round(time.perf_counter() - start, 3)


def fit(data: Prepared, args: Namespace) -> Fits:
    """Run the command's parts. Raise if none of them can run."""
    fits, parts = Fits(root_classes=args.root), COMMANDS[args.command][0]
    _starting_rows(data, args.root)
    with progress_bar(len(parts), "Analysis", None) as bar:
        for part in parts:
            fits.attempt(part, _PARTS[part], data, args)
            bar.update()
    if not fits.models:
        raise next(iter(fits.failed.values()), None) or ValueError(fits.skipped[parts[0]])
    return fits


def assess(data: Prepared, args: Namespace, fits: Fits) -> None:
    """Score new or saved fits on a sample of these data, and follow the features along the lineages."""
    elastic = [fits.models[part] for part in ("map", "tree") if part in fits.models]
    fits.far = np.asarray(elastic[0].far_rows_ if elastic and fits.origin is None else [], int)
    near = data.order[~np.isin(data.order, fits.far)]
    fits.sample, fits.few = np.sort(near[:SAMPLE_ROWS]), np.sort(near[:FEW_ROWS])
    if "map" in fits.models or fits.graph is not None:
        fits.attempt("quality", _quality, data, args)
    if fits.graph is not None:
        fits.attempt("trends", _trends, data, args)


def classes(data: Prepared, rows: np.ndarray) -> np.ndarray | None:
    """The labels of some rows, if there are few enough classes for a legend."""
    if data.table.labels is None or not 0 < (labels := data.table.labels.iloc[rows]).nunique() <= MAX_CLASSES:
        return None
    if labels.dropna().str.fullmatch(r"0|-?[1-9][0-9]*").all():
        # As numbers, class 10 comes after class 9.
        return np.array([label and int(label) for label in labels], dtype=object)
    return labels.to_numpy()


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _neighbor_inputs(data: Prepared, args: Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The points without gaps, their groups, and the settings that the dimension and the segments share."""
    (rows, columns, _), recipe = data.complete, data.recipe
    settings = _given(
        metric=args.metric,
        period=None if recipe.period is None else recipe.period[columns],
        merge_repeats=args.merge_repeats,
        device=data.device,
        random_state=args.seed,
    )
    groups = None if args.groups is None else as_text(data.table.annotations[args.groups]).to_numpy()[rows]
    return data.points if data.gaps is None else data.points[rows][:, columns], groups, settings


def _dimension(data: Prepared, args: Namespace, fits: Fits) -> Estimate:
    X, groups, settings = _neighbor_inputs(data, args)
    return estimate(X, **_given(groups=groups), **settings)


def _segments(data: Prepared, args: Namespace, fits: Fits) -> Hidalgo:
    X, groups, settings = _neighbor_inputs(data, args)
    return Hidalgo(**_given(n_components=args.segments), **settings).fit(X, **_given(groups=groups))


def _map(data: Prepared, args: Namespace, fits: Fits) -> ElasticMap:
    settings = _given(shape=args.grid, stiffness=args.stiffness)
    return ElasticMap(**settings, device=data.device, random_state=args.seed).fit(data.flat)


def _tree(data: Prepared, args: Namespace, fits: Fits) -> PrincipalGraph:
    settings = _given(n_nodes=args.nodes, branching_penalty=args.branching_penalty)
    graph = PrincipalGraph(**settings, device=data.device).fit(data.flat)
    if graph.shape_ != "none":
        given = [graph.roots(data.flat, rows) for rows in _starting_rows(data, args.root)]
        fits.roots = np.unique(np.concatenate(given)) if given else graph.roots_
        rows = data.order[:SAMPLE_ROWS]
        fits.lineages = list(graph.lineages(fits.roots, data.flat[rows], classes(data, rows)))
    return graph


def _starting_rows(data: Prepared, roots: list[str]) -> list[np.ndarray]:
    """For each root, the mask of the points of that class, or else of that name."""
    table, masks = data.table, []
    for root in roots:
        found = (np.asarray(column == root) for column in (table.labels, table.names) if column is not None)
        if (mask := next(filter(np.any, found), None)) is None:
            known = [] if table.labels is None else sorted(table.labels.dropna().unique())
            raise ValueError(
                f"--root {root!r} is not a class of the labels, nor a point's name. The classes: "
                f"{listing(known, 12) or 'none'}."
            )
        masks.append(mask)
    return masks


def _quality(data: Prepared, args: Namespace, fits: Fits) -> Any:
    X, models = data.flat[fits.few], _given(map=fits.models.get("map"), tree=fits.graph)
    projections = {part: model.project(X) for part, model in models.items()}
    points = as_tensor(X).to(data.device)
    return quality_table(points, projections, classes(data, fits.few), random_state=args.seed)


def _trends(data: Prepared, args: Namespace, fits: Fits) -> Any:
    values, names = data.features(fits.sample)
    trends = fits.graph.trends(data.flat[fits.sample], values, fits.roots, names=names)
    trends.lineages = fits.lineages
    return trends


_PARTS = {"dimension": _dimension, "segments": _segments, "map": _map, "tree": _tree}
