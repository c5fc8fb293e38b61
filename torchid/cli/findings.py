"""A summary in plain words, for the terminal and the report alike."""

from typing import Any

from torchid.io import count, listing

# An interval whose ends differ by more than this factor is told as a range, not as a value.
_UNCERTAIN = 2
_SHAPES = {
    "line": "The points lie along one path, with no fork.",
    "cycle": "The points lie along a closed loop.",
    "tree": "The points lie along a tree of {n_branches} branches with {n_leaves} ends.",
    "graph": "The points lie along a graph with loops, of {n_branches} branches and {n_leaves} free ends.",
    "forest": "The points lie along {n_pieces} separate pieces, with {n_branches} branches in all.",
}


def findings(summary: dict[str, Any]) -> dict[str, str]:
    """A few sentences for each part that was asked for."""
    parts = {"dimension": _dimension, "segments": _segments, "map": _map, "tree": _tree}
    found = {}
    if summary["fitted_on"] is not None:
        found["fit"] = (
            f"These points were placed in a fit to {summary['fitted_on']}, whose shape is told below."
        )
    for part in (*parts, "quality", "trends"):
        if problem := (summary["skipped"] | summary["failed"]).get(part):
            found[part] = f"Could not run. {problem}"
        elif part in parts and part in summary:
            unsettled = part != "dimension" and not summary[part]["converged"]
            found[part] = (
                parts[part](summary) + " The fit did not converge, so treat this as tentative." * unsettled
            )
    return found


def data_read(summary: dict[str, Any]) -> dict[str, str]:
    """What was analysed: the size, the gaps, and the columns that were and were not used."""
    size = f"{count(summary['n_points'], 'point')} with {count(summary['n_features'], 'feature')}"
    settings = summary["settings"]
    size += ", standardized" * settings["standardize"] + ", periodic" * settings["periodic"]
    size += f", as {summary['n_components']} principal components of the logged counts" * settings["counts"]
    size += f", by {settings['metric']} distance." if settings["metric"] != "euclidean" else "."
    if summary["n_gaps"]:
        size += f" There {'is' if summary['n_gaps'] == 1 else 'are'} {count(summary['n_gaps'], 'gap')}"
        size += f" in {count(summary['n_rows_with_gaps'], 'row')}."
    lines = {"data": size, "features": listing(summary["columns"], 12)}
    if summary["label_column"]:
        lines["labels"] = summary["label_column"]
    reasons: dict[str, list[str]] = {}
    for name, why in summary["unused_columns"].items():
        if name != summary["label_column"]:
            reasons.setdefault(why, []).append(name)
    if reasons:
        lines["left out"] = "; ".join(f"{listing(names)} ({why})" for why, names in reasons.items())
    return lines


def _dimension(summary: dict[str, Any]) -> str:
    dimension, low, high = (round(value, 1) for value in (summary["dimension"], *summary["interval"]))
    most = summary["n_components"] or summary["n_features"]
    kind = "components" if summary["n_components"] else "features"
    if summary["lower_bound"]:
        value = f"at least {low:g}; these data can't show an upper bound"
    elif high > _UNCERTAIN * low:
        value = f"uncertain: probably {dimension:g}, but anywhere from {low:g} to {high:g}"
    else:
        value = f"{dimension:g}" if low == high else f"about {dimension:g} (from {low:g} to {high:g})"
    return (
        f"The intrinsic dimension is {value}. That is the number of independent directions in which the data "
        f"vary near any one point, of the {most:,} that the {kind} allow."
    ) + " It is one figure for segments that differ." * (summary.get("segments", {}).get("n_segments", 1) > 1)


def _segments(summary: dict[str, Any]) -> str:
    segments = summary["segments"]
    if segments["n_segments"] == 1:
        return "The points form one segment: they don't separate into regions of different dimension."
    total = max(sum(segments["sizes"]), 1)
    each = [
        f"{dimension:.1f} ({size / total:.0%} of the points)"
        if i == 0
        else f"{dimension:.1f} ({size / total:.0%})"
        for i, (dimension, size) in enumerate(zip(segments["dimensions"], segments["sizes"], strict=True))
    ]
    return (
        f"The points fall into {len(each)} segments. Among nearest neighbours, their dimensions are "
        f"{', '.join(each[:-1])} and {each[-1]}."
    )


def _map(summary: dict[str, Any]) -> str:
    text = "A curved two-dimensional map of {} x {} nodes".format(*summary["map"]["shape"])
    quality = summary.get("quality", {})
    if "map" not in quality:
        return f"{text} was fitted."
    ours = quality["map"]
    text += f" holds {ours['variance explained']:.0%} of the variance"
    text += f" and keeps {ours['QNP']:.0%} of each point's nearest neighbours."
    if flat := quality.get("PC2"):
        text += f" Two principal components hold {flat['variance explained']:.0%} and keep {flat['QNP']:.0%}."
    return text


def _tree(summary: dict[str, Any]) -> str:
    tree = summary["tree"]
    if tree["shape"] == "none":
        return (
            "There is no trajectory: the points don't lie along a path or a tree, so they get no pseudotime."
        )
    text = _SHAPES[tree["shape"]].format_map(tree)
    if scores := summary.get("quality", {}).get("tree"):
        text += f" That holds {scores['variance explained']:.0%} of the variance."
    if tree["root_class"] is None:
        return f"{text} Pseudotime starts at an arbitrary place; --root names the true start."
    text += f" Pseudotime starts at {tree['root_class']}."
    if len(lineages := tree["lineages"]) > 1:
        text += f" There are {len(lineages)} lineages: {listing(lineages, 8)}."
    return text + f" No root reaches {count(tree['n_unreached'], 'point')}." * bool(tree["n_unreached"])
