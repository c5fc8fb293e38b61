"""Reading matrices and cells from an ``AnnData``, and keeping settings and fitted objects in its ``uns``."""

import tempfile
from collections import ChainMap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

import torchid
from torchid.inputs import as_tensor, check_choice, check_count
from torchid.io import is_counts, reduce_counts


def target(adata: Any, copy: bool) -> Any:
    """The object to write to. A copy of a backed one is held in memory."""
    if copy and not _has_x(adata):
        # `to_memory` fails on a backed file without an X.
        slots = {name: dict(getattr(adata, name)) for name in ("uns", "obsm", "varm", "obsp", "varp")}
        return type(adata)(obs=adata.obs, var=adata.var, layers=_layers(adata), **slots).copy()
    return adata.to_memory(copy=True) if copy else adata


def matrix(adata: Any, name: str) -> Any:
    """``X``, or an entry of ``obsm`` or ``layers``, as an array or a sparse matrix in memory."""
    check_choice(name, "use_rep", [*["X"] * _has_x(adata), *adata.obsm, *_layers(adata)])
    # Slicing reads a matrix that is backed by a file.
    values = adata.X[:] if name == "X" else ChainMap(adata.obsm, adata.layers)[name]
    return values if scipy.sparse.issparse(values) else as_tensor(values, name).detach().cpu().numpy()


def _has_x(adata: Any) -> bool:
    try:
        return adata.X is not None
    except KeyError:  # what a backed file without one raises
        return False


def _layers(adata: Any) -> dict[str, Any]:
    """Without None, under which anndata lists ``X`` among the layers."""
    return {name: adata.layers[name] for name in adata.layers if name is not None}


def main_matrix(adata: Any) -> str:
    """The name of ``X``, or without it of the widest layer or entry of ``obsm``."""
    if _has_x(adata):
        return "X"
    others = {**_layers(adata), **adata.obsm}
    if not others:
        raise ValueError("adata has no X, and nothing in layers or obsm.")
    return max(others, key=lambda name: others[name].shape[-1])


def prepare(
    adata: Any, use_rep: str | None, n_pcs: int | None, counts: bool | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The points to analyse, and the start of the entry in ``uns`` that says how they were made."""
    use_rep = use_rep or ("X_pca" if "X_pca" in adata.obsm and not counts else main_matrix(adata))
    points, genes = matrix(adata, use_rep), use_rep not in adata.obsm
    given = {"use_rep": use_rep, "n_pcs": n_pcs and check_count(n_pcs, "n_pcs"), **options}
    entry = {"params": {name: _storable(value) for name, value in given.items() if value is not None}}
    if (genes and is_counts(points)) if counts is None else counts:
        reduction = reduce_counts(points, **({} if n_pcs is None else {"n_components": n_pcs}))
        return reduction.transform(points), entry | {"reduction": pack(reduction), "notes": [reduction.note]}
    if n_pcs is not None and (genes or not 0 < n_pcs <= points.shape[1]):
        raise ValueError(
            f"n_pcs={n_pcs} takes the first columns of an entry of obsm, but {use_rep!r} "
            f"{'holds genes' if genes else f'has {points.shape[1]}'}. Run scanpy.pp.pca first."
        )
    return points[:, :n_pcs], entry


def _storable(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        try:
            return as_tensor(value).detach().cpu().numpy()
        except (TypeError, ValueError):
            pass
    return value if isinstance(value, int | float | np.generic) else str(value)


def with_notes(entry: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """The entry, with some notes after those on its preparation."""
    return entry | {"notes": np.array([*entry.get("notes", []), *notes], dtype=object)}


def keep_points(adata: Any, key: str, entry: dict[str, Any], points: Any) -> None:
    """Keep points that no other slot holds, so that later tools find them also in a subset."""
    adata.obsm.pop(f"{key}_points", None)
    if "reduction" in entry:
        adata.obsm[f"{key}_points"] = points


def stored(adata: Any, key: str, tool: str) -> Any:
    """The entry that a tool left in ``uns``."""
    if key not in adata.uns:
        raise ValueError(f"adata.uns has no {key!r}. Run torchid.anndata.{tool} first.")
    return adata.uns[key]


def fitted_points(adata: Any, key: str) -> Any:
    """The cells, in the space of the map or graph in ``uns[key]``."""
    params, n_features = adata.uns[key]["params"], adata.uns[key]["nodes"].shape[1]
    own = f"{key}_points" in adata.obsm
    points = matrix(adata, f"{key}_points" if own else params["use_rep"])[:, : params.get("n_pcs")]
    if points.shape[1] != n_features:
        raise ValueError(f"The {key} was fitted to {n_features} features, not to {points.shape[1]}.")
    return points


def expression(adata: Any, layer: str | None, counts: bool | None, key: str) -> Any:
    """The ``(cells, genes)`` values in which to tell results: raw counts are normalised and logged."""
    name = layer or adata.uns[key]["params"]["use_rep"]
    name = main_matrix(adata) if name in adata.obsm else name
    if name in adata.obsm:
        raise ValueError("adata has no X and no layer that holds the genes' values.")
    values = matrix(adata, name)
    if not (is_counts(values) if counts is None else counts):
        return values
    return reduce_counts(values, n_genes=2, n_components=1).expression(values)


def column(adata: Any, values: Any) -> Any:
    """The column of ``obs`` that a string names, or else the values as they are."""
    if isinstance(values, str):
        check_choice(values, "The column of obs", adata.obs.columns)
        return adata.obs[values]
    return values


def names_class(value: Any) -> bool:
    """Whether this is ``(column of obs, value or list of values)``."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str)


def cells(adata: Any, which: Any) -> Any:
    """The mask of a ``(column of obs, value or values)``, also in a list; anything else as it is."""
    if isinstance(which, list) and any(map(names_class, which)):
        return [cells(adata, one) for one in which]
    if not names_class(which):
        return which
    name, wanted = which
    for value in wanted if pd.api.types.is_list_like(wanted) else (wanted := [wanted]):
        if name not in adata.obs or not adata.obs[name].isin([value]).any():
            raise ValueError(f"No cell has {value!r} in adata.obs[{name!r}].")
    return adata.obs[name].isin(wanted).to_numpy()


def categories(codes: np.ndarray, n_classes: int) -> pd.Categorical:
    """Labels as scanpy keeps them: categories of text. A code of -1 is missing."""
    return pd.Categorical.from_codes(codes, pd.Index([str(i) for i in range(n_classes)]))


def attributes(model: Any, names: str) -> dict[str, Any]:
    """Some fitted attributes, without their last underscore. Those that are ``None`` are left out."""
    found = {name: getattr(model, f"{name}_") for name in names.split()}
    return {
        name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value
        for name, value in found.items()
        if value is not None
    }


def pack(fitted: Any) -> np.ndarray:
    """The bytes of the file that `torchid.save` writes, which ``write_h5ad`` takes as an array."""
    with tempfile.TemporaryDirectory() as folder:
        torchid.save(fitted, path := Path(folder, "fitted"))
        return np.fromfile(path, np.uint8)


def unpack(data: np.ndarray) -> Any:
    """The inverse of `pack`."""
    with tempfile.TemporaryDirectory() as folder:
        np.asarray(data, np.uint8).tofile(path := Path(folder, "fitted"))
        return torchid.load(path)
