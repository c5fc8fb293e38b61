"""A summary in plain words, for the terminal and the report alike."""

from typing import Any

from torchid.io import count, listing

_UNCERTAIN = 2


def findings(summary: dict[str, Any]) -> dict[str, str]:
    """A few sentences for each part that was asked for."""
    parts = {"dimension": _dimension, "segments": _segments, "map": _map, "tree": _tree, "quality": None}
    found = {}
    for part, tell in parts.items():
        if part in summary["skipped"]:
            found[part] = f"Could not run. {summary['skipped'][part]}"
        elif tell and part in summary:
            unsettled = part != "dimension" and not summary[part]["converged"]
            found[part] = tell(summary) + " The fit did not converge, so treat this as tentative." * unsettled
    return found


def explain(error: Exception) -> str:
    """An error's message, with its type unless it is one that bad data are expected to raise."""
    expected = isinstance(error, ValueError | OSError | MemoryError) and str(error)
    return expected or f"{type(error).__name__}: {error}"


def data_read(summary: dict[str, Any]) -> dict[str, str]:
    """What was analysed: the size, the gaps, and the columns that were and were not used."""
    size = f"{count(summary['n_points'], 'point')} with {count(summary['n_features'], 'feature')}"
    size += ", standardized." if summary["settings"]["standardize"] else "."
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
    if high > _UNCERTAIN * low:
        value = f"uncertain: probably {dimension:g}, but anywhere from {low:g} to {high:g}"
    else:
        value = f"{dimension:g}" if low == high else f"about {dimension:g} (from {low:g} to {high:g})"
    return (
        f"The intrinsic dimension is {value}. That is the number of independent directions in which the data "
        f"vary near any one point, of the {summary['n_features']:,} that the features allow."
    )


def _segments(summary: dict[str, Any]) -> str:
    segments = summary["segments"]
    if segments["n_segments"] == 1:
        return "The points form one segment: no region was found whose dimension differs from the rest."
    total = sum(segments["sizes"])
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
    shape = (
        f"{tree['n_branches']} branches and {tree['n_leaves']} ends" if tree["n_branches"] > 1 else "no fork"
    )
    text = f"A principal tree of {tree['n_nodes']} nodes has {shape}."
    if scores := summary.get("quality", {}).get("tree"):
        text += f" It holds {scores['variance explained']:.0%} of the variance."
    start = "one end of its longest path" if tree["root_class"] is None else f"the class {tree['root_class']}"
    return f"{text} Pseudotime starts at {start}."
