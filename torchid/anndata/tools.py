"""The tools for the dimension, its segments, and elastic maps."""

from typing import Any

import numpy as np

import torchid
from torchid.anndata import access


def dimension(
    adata: Any,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    counts: bool | None = None,
    groups: Any = None,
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
    n_pcs : int, optional
        How many leading columns of that entry of ``obsm``, or components of raw counts, to use.
    counts : bool, optional
        Whether the matrix holds raw counts, to prepare by `torchid.io.reduce_counts`; by default, if it
        looks so.
    groups : str or array-like, optional
        A column of ``obs``, or a label for each cell. Cells of one group are never each other's
        neighbours.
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
    >>> import torchid.anndata as tl
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> tl.dimension(adata)
    >>> adata.uns["dimension"]["dimension"]
    2.0
    """
    X, entry = access.prepare(adata, use_rep, n_pcs, counts, options | {"groups": _name(groups)})
    found = torchid.estimate(X, groups=access.column(adata, groups), **options)
    adata = access.target(adata, copy)
    adata.uns[key_added] = access.with_notes(entry, found.notes) | {
        "dimension": float(found.dimension),
        "interval": found.interval,
        "scales": dict(vars(found.scales)),
    }
    return adata if copy else None


def segments(
    adata: Any,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    counts: bool | None = None,
    groups: Any = None,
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
    n_pcs : int, optional
        How many leading columns of that entry of ``obsm``, or components of raw counts, to use.
    counts : bool, optional
        Whether the matrix holds raw counts, to prepare by `torchid.io.reduce_counts`; by default, if it
        looks so.
    groups : str or array-like, optional
        A column of ``obs``, or a label for each cell. Cells of one group are never each other's
        neighbours.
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
    >>> import torchid.anndata as tl
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> tl.segments(adata, n_components=1)
    >>> list(adata.obs)
    ['segment', 'segment_probability', 'segment_dimension']
    """
    options["random_state"] = random_state
    X, entry = access.prepare(adata, use_rep, n_pcs, counts, options | {"groups": _name(groups)})
    model = torchid.Hidalgo(**options).fit(X, groups=access.column(adata, groups))
    adata = access.target(adata, copy)
    adata.obs[key_added] = access.categories(model.labels_, model.n_components_)
    adata.obs[f"{key_added}_probability"] = model.probabilities_.max(1)
    adata.obs[f"{key_added}_dimension"] = model.dimension_pw_
    adata.uns[key_added] = access.with_notes(entry, model.notes_) | access.attributes(
        model, "dimensions intervals converged"
    )
    return adata if copy else None


def _name(groups: Any) -> str | None:
    return groups if isinstance(groups, str) else None


def elastic_map(
    adata: Any,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    counts: bool | None = None,
    key_added: str = "elastic_map",
    copy: bool = False,
    **options: Any,
) -> Any:
    """The coordinates on a `torchid.ElasticMap` in ``obsm["X_" + key]``, and the map in ``uns``.

    Parameters
    ----------
    adata : AnnData
        The cells.
    use_rep : str, optional
        ``"X"``, or a key of ``obsm`` or ``layers``; by default ``"X_pca"`` if it is there, else
        ``"X"``.
    n_pcs : int, optional
        How many leading columns of that entry of ``obsm``, or components of raw counts, to use.
    counts : bool, optional
        Whether the matrix holds raw counts, to prepare by `torchid.io.reduce_counts`; by default, if it
        looks so.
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
    >>> import torchid.anndata as tl
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> tl.elastic_map(adata, shape=(4, 4))
    >>> adata.obsm["X_elastic_map"].shape
    (200, 2)
    """
    X, entry = access.prepare(adata, use_rep, n_pcs, counts, options)
    model, adata = torchid.ElasticMap(**options).fit(X), access.target(adata, copy)
    adata.obsm[f"X_{key_added}"] = np.asarray(model.transform(X))
    access.keep_points(adata, key_added, entry, X)
    found = access.attributes(model, "nodes edges energy converged") | {"model": access.pack(model)}
    adata.uns[key_added] = access.with_notes(entry, model.notes_) | found
    return adata if copy else None


def get_map(adata: Any, key: str = "elastic_map") -> tuple[Any, Any]:
    """The stored `elastic_map` as a fitted estimator, and the cells in its space.

    Parameters
    ----------
    adata : AnnData
        The cells.
    key : str, default="elastic_map"
        The key under which it is stored.

    Returns
    -------
    emap : ElasticMap
        The map.
    X : array of shape (cells, features)
        What its methods take.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> tl.elastic_map(adata, shape=(4, 4))
    >>> emap, X = tl.get_map(adata)
    >>> emap.project(X).shape
    (200, 5)
    """
    if "model" not in (entry := access.stored(adata, key, "elastic_map")):
        raise ValueError(
            f"adata.uns[{key!r}] has only the map's nodes. Run torchid.anndata.elastic_map again."
        )
    return access.unpack(entry["model"]), access.fitted_points(adata, key)
