"""The tools that fit an estimator to an ``AnnData`` and store its results there."""

from collections import ChainMap
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchid
from torchid.elastic import Locator, Skeleton, check_indices
from torchid.inputs import as_points, as_tensor, check_choice


def dimension(
    adata: Any,
    *,
    use_rep: str | None = None,
    key_added: str = "dimension",
    copy: bool = False,
    **options: Any,
) -> Any:
    """The intrinsic dimension by `torchid.estimate`, with its interval, scales and notes, in ``uns``.

    Parameters
    ----------
    adata : AnnData
        The cells.
    use_rep : str, optional
        ``"X"``, or a key of ``obsm`` or ``layers``; by default ``"X_pca"`` if it is there, else
        ``"X"``.
    key_added : str, default="dimension"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.
    **options
        Settings of `torchid.estimate`.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for.

    Examples
    --------
    >>> import anndata, torchid
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> torchid.anndata.dimension(adata)
    >>> adata.uns["dimension"]["dimension"]
    2.0
    """
    adata, X, params = _open(adata, use_rep, copy, options)
    found = torchid.estimate(X, **options)
    adata.uns[key_added] = {
        "params": params,
        "dimension": float(found.dimension),
        "interval": found.interval,
        "scales": dict(vars(found.scales)),
        "notes": np.array(found.notes, dtype=object),
    }
    return adata if copy else None


def segments(
    adata: Any,
    *,
    use_rep: str | None = None,
    key_added: str = "segment",
    copy: bool = False,
    random_state: Any = 0,
    **options: Any,
) -> Any:
    """Segments by `torchid.Hidalgo` in ``obs[key]``, with ``key_probability`` and ``key_dimension``.

    Parameters
    ----------
    adata : AnnData
        The cells.
    use_rep : str, optional
        ``"X"``, or a key of ``obsm`` or ``layers``; by default ``"X_pca"`` if it is there, else
        ``"X"``.
    key_added : str, default="segment"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.
    random_state : int, default=0
        Seeds the sampler.
    **options
        Settings of `torchid.Hidalgo`.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for.

    Examples
    --------
    >>> import anndata, torchid
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> torchid.anndata.segments(adata, n_components=1)
    >>> list(adata.obs)
    ['segment', 'segment_probability', 'segment_dimension']
    """
    options["random_state"] = random_state
    adata, X, params = _open(adata, use_rep, copy, options)
    model = torchid.Hidalgo(**options).fit(X)
    adata.obs[key_added] = _categories(model.labels_, model.n_components_)
    adata.obs[f"{key_added}_probability"] = model.probabilities_.max(1)
    adata.obs[f"{key_added}_dimension"] = model.dimension_pw_
    adata.uns[key_added] = {"params": params, **_fitted(model, "dimensions", "intervals", "converged")}
    return adata if copy else None


def elastic_map(
    adata: Any,
    *,
    use_rep: str | None = None,
    key_added: str = "elastic_map",
    copy: bool = False,
    **options: Any,
) -> Any:
    """The coordinates on a `torchid.ElasticMap` in ``obsm["X_" + key]``, and its nodes in ``uns``.

    Parameters
    ----------
    adata : AnnData
        The cells.
    use_rep : str, optional
        ``"X"``, or a key of ``obsm`` or ``layers``; by default ``"X_pca"`` if it is there, else
        ``"X"``.
    key_added : str, default="elastic_map"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.
    **options
        Settings of `torchid.ElasticMap`.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for.

    Examples
    --------
    >>> import anndata, torchid
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> torchid.anndata.elastic_map(adata, shape=(4, 4))
    >>> adata.obsm["X_elastic_map"].shape
    (200, 2)
    """
    adata, X, params = _open(adata, use_rep, copy, options)
    model = torchid.ElasticMap(**options)
    adata.obsm[f"X_{key_added}"] = np.asarray(model.fit_transform(X))
    adata.uns[key_added] = {"params": params, **_fitted(model, "nodes", "edges", "energy", "converged")}
    return adata if copy else None


def tree(
    adata: Any, *, use_rep: str | None = None, key_added: str = "tree", copy: bool = False, **options: Any
) -> Any:
    """A `torchid.PrincipalTree`: ``obs[key + "_branch"]``, ``obs[key + "_node"]``, and the graph in ``uns``.

    The cells' places on the metro map go in ``obsm["X_" + key]``. A trimmed cell has no branch.

    Parameters
    ----------
    adata : AnnData
        The cells.
    use_rep : str, optional
        ``"X"``, or a key of ``obsm`` or ``layers``; by default ``"X_pca"`` if it is there, else
        ``"X"``.
    key_added : str, default="tree"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.
    **options
        Settings of `torchid.PrincipalTree`.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for.

    Examples
    --------
    >>> import anndata, torchid
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> torchid.anndata.tree(adata, n_nodes=6)
    >>> list(adata.obs)
    ['tree_branch', 'tree_node']
    """
    adata, X, params = _open(adata, use_rep, copy, options)
    model = torchid.PrincipalTree(**options).fit(X)
    adata.obs[f"{key_added}_branch"] = _categories(model.predict(X), len(model.branches_))
    adata.obs[f"{key_added}_node"] = model.nearest_node(X)
    adata.obsm[f"X_{key_added}"] = np.asarray(model.transform(X))
    graph = _fitted(model, "nodes", "edges", "leaves", "forks", "energy", "converged")
    adata.uns[key_added] = {"params": params, **graph, "layout": model.metro_layout()}
    return adata if copy else None


def pseudotime(
    adata: Any,
    root: int | tuple[str, Any] | None = None,
    *,
    tree_key: str = "tree",
    key_added: str = "pseudotime",
    copy: bool = False,
) -> Any:
    """Each cell's distance along the stored `tree`, in ``obs[key]``.

    Parameters
    ----------
    adata : AnnData
        The cells.
    root : int or (str, object), optional
        A node, or ``(column of obs, value)`` for the node nearest the mean of those cells. By default
        it is the node nearest scanpy's root cell, ``uns["iroot"]``.
    tree_key : str, default="tree"
        Where the tree is.
    key_added : str, default="pseudotime"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.

    Returns
    -------
    AnnData or None
        The copy, if one was asked for.

    Examples
    --------
    >>> import anndata, torchid
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> torchid.anndata.tree(adata, n_nodes=6)
    >>> torchid.anndata.pseudotime(adata, root=0)
    >>> adata.obs["pseudotime"].shape
    (200,)
    """
    if tree_key not in adata.uns:
        raise ValueError(f"adata.uns has no {tree_key!r}. Run torchid.anndata.tree first.")
    graph = adata.uns[tree_key]
    adata, X, _ = _open(adata, graph["params"]["use_rep"], copy, {})
    points, nodes = as_points(X, allow_nan=True), as_tensor(graph["nodes"])
    if points.shape[1] != nodes.shape[1]:
        raise ValueError(f"The tree was fitted to {nodes.shape[1]} features, not to {points.shape[1]}.")
    if root is None or isinstance(root, tuple):
        centre = points[_root_cells(adata, root)].nanmean(0, keepdim=True)
        root = int(Locator(nodes, [])(centre)[0])
    node = int(check_indices([root], "root", len(nodes))[0])
    skeleton = Skeleton(nodes, graph["edges"])
    adata.obs[key_added] = skeleton.pseudotime(skeleton.locate(points), node).numpy()
    adata.uns[key_added] = {"params": {"tree_key": tree_key, "root": node}}
    return adata if copy else None


def _root_cells(adata: Any, group: tuple[str, Any] | None) -> torch.Tensor:
    if group is None:
        if "iroot" not in adata.uns:
            raise ValueError("Give root, as a node or (column of obs, value), or set adata.uns['iroot'].")
        return torch.tensor([int(adata.uns["iroot"])], device="cpu")
    column, value = group
    if column not in adata.obs or not (cells := adata.obs[column].isin([value])).any():
        raise ValueError(f"No cell has {value!r} in adata.obs[{column!r}].")
    return torch.tensor(cells.to_numpy(), device="cpu")


def _open(
    adata: Any, use_rep: str | None, copy: bool, options: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The object to write to, the matrix to analyse, and the settings in a form that ``write_h5ad`` takes."""
    use_rep = use_rep or ("X_pca" if "X_pca" in adata.obsm else "X")
    check_choice(use_rep, "use_rep", ["X", *adata.obsm, *adata.layers])
    # Slicing reads a matrix that is backed by a file.
    matrix = adata.X[:] if use_rep == "X" else ChainMap(adata.obsm, adata.layers)[use_rep]
    params = {name: _storable(value) for name, value in options.items() if value is not None}
    return adata.copy() if copy else adata, as_tensor(matrix).numpy(), {"use_rep": use_rep, **params}


def _storable(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray | torch.Tensor):
        return as_tensor(value).detach().cpu().numpy()
    return value if isinstance(value, int | float | np.generic) else str(value)


def _fitted(model: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(model, f"{name}_") for name in names}


def _categories(codes: np.ndarray, n_classes: int) -> pd.Categorical:
    """Labels as scanpy keeps them: categories of text. A code of -1 is missing."""
    return pd.Categorical.from_codes(codes, pd.Index([str(i) for i in range(n_classes)]))
