"""Figures of what the tools stored. matplotlib is imported when one is drawn."""

from typing import Any

import pandas as pd

from torchid.anndata import access
from torchid.anndata.tools import get_map
from torchid.anndata.trajectories import get_trends, known_root, rooted_tree
from torchid.anndata.trees import get_tree
from torchid.elastic import ScaledData, principal_scores
from torchid.inputs import as_tensor


def _colors(adata: Any, color: Any, key: str) -> Any:
    """The values of a column of ``obs`` or of a gene, by its name."""
    if not isinstance(color, str):
        return color
    if color in adata.obs:
        return adata.obs[color]
    if color not in adata.var_names:
        raise ValueError(f"{color!r} is neither a column of adata.obs nor a gene.")
    values = access.expression(adata, None, None, key)[:, [list(adata.var_names).index(color)]]
    return pd.Series(as_tensor(values).double().numpy()[:, 0], name=color)


def plot_tree(
    adata: Any,
    color: Any = None,
    *,
    basis: str | None = None,
    root: Any = None,
    tree_key: str = "tree",
    ax: Any = None,
) -> Any:
    """The stored `tree` over an embedding of the cells.

    Parameters
    ----------
    adata : AnnData
        The cells.
    color : str or array-like, optional
        A column of ``obs``, a gene, or a class or quantity for each cell.
    basis : str, optional
        A key of ``obsm``, with or without its ``"X_"``; by default the UMAP, or else two principal
        components.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default that of the stored `pseudotime`, or the tree's ``start``, or else the node nearest
        scanpy's root cell, ``uns["iroot"]``.
    tree_key : str, default="tree"
        The key under which the graph is stored.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> len(tl.plot_tree(adata, "tree_branch").get_legend().texts)
    3
    """
    from torchid.plot.graphs import graph_on_embedding

    graph, X = get_tree(adata, tree_key)
    basis = basis or ("X_umap" if "X_umap" in adata.obsm else None)
    if basis is None:
        embedding = principal_scores(ScaledData(as_tensor(X)), 2)[0]
    else:
        embedding = access.matrix(adata, f"X_{basis}" if f"X_{basis}" in adata.obsm else basis)
    root = known_root(adata, root, tree_key, graph, X)
    return graph_on_embedding(graph, X, embedding, _colors(adata, color, tree_key), ax, root=root)


def plot_metro(
    adata: Any, color: Any = None, *, root: Any = None, tree_key: str = "tree", ax: Any = None
) -> Any:
    """The metro map of the stored `tree`.

    Parameters
    ----------
    adata : AnnData
        The cells.
    color : str or array-like, optional
        A column of ``obs``, a gene, or a class or quantity for each cell.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default that of the stored `pseudotime`, or the tree's ``start``, or else the node nearest
        scanpy's root cell, ``uns["iroot"]``.
    tree_key : str, default="tree"
        The key under which the graph is stored.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> len(tl.plot_metro(adata, "tree_branch").get_legend().texts)
    3
    """
    graph, X = get_tree(adata, tree_key)
    return graph.plot(
        X, _colors(adata, color, tree_key), ax, root=known_root(adata, root, tree_key, graph, X)
    )


def plot_gene(adata: Any, gene: str, *, root: Any = None, tree_key: str = "tree", ax: Any = None) -> Any:
    """A gene against pseudotime, with its trend on each lineage.

    Parameters
    ----------
    adata : AnnData
        The cells.
    gene : str
        A gene, or a numeric column of ``obs``.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default that of the stored `pseudotime`, or the tree's ``start``, or else the node nearest
        scanpy's root cell, ``uns["iroot"]``.
    tree_key : str, default="tree"
        The key under which the graph is stored.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> len(tl.plot_gene(adata, "0").lines)
    2
    """
    from torchid.plot.graphs import along_pseudotime

    graph, X, nodes = rooted_tree(adata, root, tree_key)
    return along_pseudotime(graph, X, _colors(adata, gene, tree_key), nodes, ax)


def plot_trends(adata: Any, genes: Any = 40, *, key: str = "trends", ax: Any = None) -> Any:
    """The heat map of the stored `trends`.

    Parameters
    ----------
    adata : AnnData
        The cells.
    genes : int or list of str, default=40
        How many of the genes that change to show, or their names.
    key : str, default="trends"
        The key under which it is stored.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> tl.trends(adata)
    >>> len(tl.plot_trends(adata, 2).get_yticklabels())
    2
    """
    return get_trends(adata, key).plot(genes, ax)


def plot_map(adata: Any, color: Any = None, *, key: str = "elastic_map", ax: Any = None) -> Any:
    """The cells on the stored `elastic_map`.

    Parameters
    ----------
    adata : AnnData
        The cells.
    color : str or array-like, optional
        A column of ``obs``, a gene, or a class or quantity for each cell.
    key : str, default="elastic_map"
        The key under which it is stored.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> adata = anndata.AnnData(torchid.datasets.random_manifold(200, 2, 5, random_state=0).numpy())
    >>> tl.elastic_map(adata, shape=(4, 4))
    >>> tl.plot_map(adata, "0").get_xlabel()
    'map 1'
    """
    emap, X = get_map(adata, key)
    return emap.plot(X, _colors(adata, color, key), ax=ax)
