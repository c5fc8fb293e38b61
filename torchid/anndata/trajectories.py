"""The tools that read a stored graph as a trajectory: pseudotime, fates and trends."""

from typing import Any

import numpy as np
import pandas as pd

from torchid.anndata import access
from torchid.anndata.trees import TREND_SLOTS, get_tree
from torchid.elastic.trajectories import Trends
from torchid.inputs import as_tensor


def known_root(adata: Any, root: Any, tree_key: str, graph: Any, X: Any, reuse: bool = True) -> Any:
    """The nodes that ``root`` names, or by default those that are known; ``None`` if none is."""
    if access.names_class(root):
        return graph.roots(X, access.cells(adata, root))
    if root is not None:
        return as_tensor(root, "root").cpu().numpy().reshape(-1)
    for entry in reversed(list(adata.uns.values()) if reuse else []):
        params = entry.get("params") if isinstance(entry, dict) else None
        if isinstance(params, dict) and params.get("tree_key") == tree_key and "tool" not in entry:
            return np.reshape(params["root"], -1)
    if "start" in adata.uns[tree_key]["params"]:
        return as_tensor(graph.roots_).cpu().numpy()
    return graph.nearest_node(X[[int(adata.uns["iroot"])]]) if "iroot" in adata.uns else None


def rooted_tree(adata: Any, root: Any, tree_key: str, reuse: bool = True) -> tuple[Any, Any, np.ndarray]:
    """The stored graph, the cells in its space, and the root's nodes."""
    graph, X = get_tree(adata, tree_key)
    if (nodes := known_root(adata, root, tree_key, graph, X, reuse)) is None:
        raise ValueError("Give root, as a node or (column of obs, value), or set adata.uns['iroot'].")
    return graph, X, nodes


def _params(tree_key: str, root: np.ndarray) -> dict[str, Any]:
    return {"params": {"tree_key": tree_key, "root": int(root[0]) if len(root) == 1 else root}}


def pseudotime(
    adata: Any, root: Any = None, *, tree_key: str = "tree", key_added: str = "pseudotime", copy: bool = False
) -> Any:
    """Each cell's distance along the stored `tree` from the nearest root, in ``obs[key]``.

    On a cycle it goes once round. It is inf in a piece of the graph that has no root.

    Parameters
    ----------
    adata : AnnData
        The cells.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default it is the tree's ``start``, or else the node nearest scanpy's root cell,
        ``uns["iroot"]``.
    tree_key : str, default="tree"
        The key under which the graph is stored.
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
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> tl.pseudotime(adata)
    >>> adata.obs["pseudotime"].shape
    (300,)
    """
    graph, X, nodes = rooted_tree(adata, root, tree_key, reuse=False)
    times, adata = graph.pseudotime(X, nodes), access.target(adata, copy)
    adata.obs[key_added], adata.uns[key_added] = times, _params(tree_key, nodes)
    return adata if copy else None


def fates(
    adata: Any,
    root: Any = None,
    *,
    labels: Any = None,
    tree_key: str = "tree",
    key_added: str = "fates",
    copy: bool = False,
) -> Any:
    """Each cell's probability of each lineage of the stored `tree`, as a data frame in ``obsm[key]``.

    The lineages' nodes go in ``uns[key]["lineages"]``, by name.

    Parameters
    ----------
    adata : AnnData
        The cells.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default that of the stored `pseudotime`, or the tree's ``start``, or else the node nearest
        scanpy's root cell, ``uns["iroot"]``.
    labels : str or array-like, optional
        A column of ``obs``, or each cell's class, to name the lineages by.
    tree_key : str, default="tree"
        The key under which the graph is stored.
    key_added : str, default="fates"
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
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> tl.fates(adata)
    >>> adata.obsm["fates"].shape
    (300, 2)
    """
    graph, X, nodes = rooted_tree(adata, root, tree_key)
    lineages = graph.lineages(nodes, X, access.column(adata, labels))
    # HDF5 takes a slash for a folder.
    paths = {name.replace("/", "|"): as_tensor(path).cpu().numpy() for name, path in lineages.items()}
    table, adata = (
        pd.DataFrame(graph.fate_probabilities(X, nodes), adata.obs_names, list(paths)),
        access.target(adata, copy),
    )
    adata.obsm[key_added] = table
    adata.uns[key_added] = _params(tree_key, nodes) | {"tool": "fates", "lineages": paths}
    return adata if copy else None


def trends(
    adata: Any,
    root: Any = None,
    *,
    labels: Any = None,
    layer: str | None = None,
    counts: bool | None = None,
    tree_key: str = "tree",
    key_added: str = "trends",
    copy: bool = False,
) -> Any:
    """Each gene's trend along the stored `tree`, with its effects and tests as a data frame in ``varm[key]``.

    The columns are those of the ``table`` of `torchid.elastic.trajectories.Trends`.

    Parameters
    ----------
    adata : AnnData
        The cells.
    root : int, list of int or (str, object), optional
        Nodes, or ``(column of obs, value or list of values)`` for the nodes where those cells start. By
        default that of the stored `pseudotime`, or the tree's ``start``, or else the node nearest
        scanpy's root cell, ``uns["iroot"]``.
    labels : str or array-like, optional
        A column of ``obs``, or each cell's class, to name the lineages by.
    layer : str, optional
        The layer that holds the genes' values; by default the one that the graph was fitted to, or
        ``X``.
    counts : bool, optional
        Whether those are raw counts, to normalise and log; by default, if they look so.
    tree_key : str, default="tree"
        The key under which the graph is stored.
    key_added : str, default="trends"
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
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> tl.trends(adata)
    >>> adata.varm["trends"].shape
    (5, 9)
    """
    graph, X, nodes = rooted_tree(adata, root, tree_key)
    values = access.expression(adata, layer, counts, tree_key)
    found = graph.trends(X, values, nodes, access.column(adata, labels), names=adata.var_names)
    adata, table = access.target(adata, copy), found.table.set_axis(adata.var_names)
    arrays = table, found.curves.transpose(2, 0, 1).astype(np.float32), found.lineage_p_values.T
    adata.varm.update({key_added + end: values for end, values in zip(TREND_SLOTS, arrays, strict=True)})
    grid = {"lineages": np.array(found.lineages, dtype=object), "time": found.time}
    adata.uns[key_added] = _params(tree_key, nodes) | {"tool": "trends"} | grid
    return adata if copy else None


def get_trends(adata: Any, key: str = "trends") -> Trends:
    """The stored `trends` as the object that a graph gives, with its methods.

    Parameters
    ----------
    adata : AnnData
        The cells.
    key : str, default="trends"
        The key under which it is stored.

    Returns
    -------
    Trends
        Its q-values are computed over the genes that ``adata`` now has.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> tl.trends(adata)
    >>> len(tl.get_trends(adata).lineages)
    2
    """
    entry = access.stored(adata, key, "trends")
    table, curves, p_values = (adata.varm[key + end] for end in TREND_SLOTS)
    explained, overall, branch = table[["explained", "p_value", "branch_p_value"]].to_numpy().T
    lineages, along = list(entry["lineages"]), np.asarray(p_values).T
    curves, features = np.asarray(curves).transpose(1, 2, 0), adata.var_names.to_numpy()
    return Trends(features, lineages, entry["time"], curves, explained, overall, branch, along)
