"""The fits of one file. Each is a call of the library, with its defaults for what the user did not set."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchid.cli.arguments import COMMANDS
from torchid.cli.findings import explain
from torchid.cli.preparation import Prepared, complete
from torchid.dimension import TiesError, estimate
from torchid.elastic.graphs import PrincipalTree
from torchid.elastic.maps import ElasticMap
from torchid.inputs import as_tensor
from torchid.metrics import quality_table
from torchid.mixture import Hidalgo
from torchid.progress import progress_bar


@dataclass
class Fits:
    """By part: what was fitted, how long that took, or why it could not run."""

    models: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def attempt(self, part: str, compute: Callable[..., Any], *inputs: Any) -> None:
        """Run one part. Its warnings become notes."""
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                self.models[part] = compute(*inputs)
        except Exception as error:
            self.skipped[part] = explain(error)
            return
        # Not its subclass ConvergenceWarning: the findings tell of that, without the advice for Python.
        notes = dict.fromkeys(str(w.message) for w in caught if w.category is UserWarning)
        self.notes += [f"{part.capitalize()}: {note}" for note in notes]
        self.seconds[part] = round(time.perf_counter() - start, 3)


def fit(data: Prepared, args: Namespace) -> Fits:
    """Run the command's parts. Raise if none of them can run."""
    fits, parts = Fits(), COMMANDS[args.command][0]
    with progress_bar(len(parts), "Analysis", None) as bar:
        for part in parts:
            fits.attempt(part, _PARTS[part], data, args)
            bar.update()
    if not fits.models:
        raise ValueError(fits.skipped[parts[0]])
    if elastic := {part: model for part, model in fits.models.items() if part in ("map", "tree")}:
        fits.attempt("quality", _quality, data, args, elastic)
    return fits


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _dimension(data: Prepared, args: Namespace) -> Any:
    return estimate(complete(data)[0], device=data.device, random_state=args.seed)


def _segments(data: Prepared, args: Namespace) -> Hidalgo:
    model = Hidalgo(**_given(n_components=args.segments), device=data.device, random_state=args.seed)
    try:
        return model.fit(complete(data)[0])
    except TiesError:
        raise ValueError("Too many distances are ties, as on a grid or in data of few values.") from None


def _map(data: Prepared, args: Namespace) -> ElasticMap:
    settings = _given(shape=args.grid, stiffness=args.stiffness)
    model = ElasticMap(**settings, device=data.device, random_state=args.seed)
    return model.fit(data.table.values, sample_weight=_weights(data))


def _tree(data: Prepared, args: Namespace) -> PrincipalTree:
    nodes = args.nodes or min(30, max(2, len(data.far) // 3))
    model = PrincipalTree(nodes, **_given(branching_penalty=args.branching_penalty), device=data.device)
    return model.fit(data.table.values, sample_weight=_weights(data))


def _weights(data: Prepared) -> np.ndarray | None:
    return ~data.far if data.far.any() else None


def _quality(data: Prepared, args: Namespace, models: dict[str, Any]) -> Any:
    X = data.table.values[data.sample]
    projections = {part: model.project(X) for part, model in models.items()}
    points = as_tensor(X).to(data.device)
    return quality_table(points, projections, data.classes, random_state=args.seed)


_PARTS = {"dimension": _dimension, "segments": _segments, "map": _map, "tree": _tree}
