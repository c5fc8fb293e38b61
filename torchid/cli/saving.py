"""A fit in a file, with all that is needed to apply it to other data."""

from pathlib import Path

from torchid.cli.fitting import Fits
from torchid.cli.preparation import Prepared, Recipe
from torchid.storage import load, save

_DESCRIPTION = ("origin", "roots", "root_classes", "lineages")


def save_fits(path: Path, origin: Path, data: Prepared, fits: Fits) -> None:
    """Write the segments, the map and the graph, with the recipe that made their points."""
    models = {part: fits.models[part] for part in ("segments", "map", "tree") if part in fits.models}
    if "segments" in models and not isinstance(data.complete[1], slice):
        del models["segments"]
        fits.notes.append("Segments: They were fitted on some of the columns, and are not saved.")
    content = {name: vars(fits)[name] for name in _DESCRIPTION} | {"origin": origin.name}
    save(content | models | {"recipe": vars(data.recipe)}, path)


def load_fits(path: Path, device: str | None) -> tuple[Recipe, Fits]:
    """What `save_fits` wrote."""
    content = load(path, device or "cpu")
    if not isinstance(content, dict) or "recipe" not in content:
        raise ValueError("This file was not written by --save. Open it in Python, with torchid.load.")
    recipe, description = Recipe(**content.pop("recipe")), {name: content.pop(name) for name in _DESCRIPTION}
    return recipe, Fits(content, **description)
