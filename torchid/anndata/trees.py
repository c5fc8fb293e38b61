"""A principal graph in an ``AnnData``: fitting it, taking it out, putting it back, and placing new cells."""

import warnings
from copy import copy as shallow_copy, deepcopy
from typing import Any

import numpy as np

import torchid
from torchid.anndata import access
from torchid.inputs import as_tensor
from torchid.io import is_counts

_ATTRIBUTES = "nodes edges leaves forks energy converged shape support bridges roots"
TREND_SLOTS = ("", "_curves", "_lineage_p_values")
"""The endings of the keys of ``varm`` that hold trends."""
# The cells on which to check that some loadings give a representation, and the error allowed in float32.
_CHECKED_CELLS, _PCA_TOLERANCE = 200, 1e-2


def tree(
    adata: Any,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    counts: bool | None = None,
    start: Any = None,
    ends: Any = None,
    key_added: str = "tree",
    copy: bool = False,
    **options: Any,
) -> Any:
    """A `torchid.PrincipalGraph`: ``obs[key + "_branch"]``, ``obs[key + "_node"]``, and the graph in ``uns``.

    The cells' places on the metro map go in ``obsm["X_" + key]``. A cell that the fit leaves out has no
    branch. Pseudotime, fates and trends that came from an earlier graph of that name are removed.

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
    start, ends : (str, object) or array-like, optional
        Known starting and terminal cells: ``(column of obs, value or list of values)``, a mask, or row
        numbers. ``ends`` may be a list of those.
    key_added : str, default="tree"
        Where the results go.
    copy : bool, default=False
        Whether to return a changed copy instead of writing in place.
    **options
        Settings of `torchid.PrincipalGraph`.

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
    >>> adata.uns["tree"]["shape"], adata.obs["tree_branch"].nunique()
    ('tree', 3)
    """
    known = {"start": start, "ends": ends}
    X, entry = access.prepare(adata, use_rep, n_pcs, counts, options | known)
    graph = torchid.PrincipalGraph(**options).fit(X, **{k: access.cells(adata, v) for k, v in known.items()})
    if graph.shape_ == "none":
        warnings.warn("The cells form no trajectory. The stored graph is a plain curve.", stacklevel=2)
    adata, entry["preparation"] = access.target(adata, copy), np.array(entry.pop("notes", []), dtype=object)
    _store(adata, key_added, entry, graph, X)
    access.keep_points(adata, key_added, entry, X)
    return adata if copy else None


def _store(adata: Any, key: str, entry: dict[str, Any], graph: Any, X: Any) -> None:
    # A user's own operations can't be saved, and a fitted graph needs them no more.
    model = access.pack(shallow_copy(graph).set_params(grammar=None) if hasattr(graph, "grammar") else graph)
    branch, node, places = graph.predict(X), graph.nearest_node(X), graph.transform(X)
    for name, other in list(adata.uns.items()):
        params = other.get("params") if isinstance(other, dict) else None
        if isinstance(params, dict) and params.get("tree_key") == key:
            _forget(adata, name)
    adata.uns.pop(f"{key}_branch_colors", None)
    adata.obs[f"{key}_branch"] = access.categories(branch, len(graph.branches_))
    adata.obs[f"{key}_node"], adata.obsm[f"X_{key}"] = node, np.asarray(places)
    kept = {name: deepcopy(entry[name]) for name in ("params", "reduction", "preparation") if name in entry}
    layout = as_tensor(graph.metro_layout()).cpu().numpy()
    notes = np.array([*entry.get("preparation", []), *graph.notes_], dtype=object)
    adata.uns[key] = (
        kept | access.attributes(graph, _ATTRIBUTES) | {"layout": layout, "notes": notes, "model": model}
    )


def _forget(adata: Any, key: str) -> None:
    """Remove a result of `pseudotime`, `fates` or `trends`."""
    slots = {"fates": [(adata.obsm, key)], "trends": [(adata.varm, key + end) for end in TREND_SLOTS]}
    for slot, name in slots.get(adata.uns.pop(key).get("tool"), [(adata.obs, key)]):
        if name in slot:
            del slot[name]


def get_tree(adata: Any, key: str = "tree") -> tuple[Any, Any]:
    """The stored `tree` as a fitted estimator, and the cells in its space.

    Parameters
    ----------
    adata : AnnData
        The cells.
    key : str, default="tree"
        The key under which it is stored.

    Returns
    -------
    graph : PrincipalGraph
        The graph.
    X : array of shape (cells, features)
        What its methods take.

    Examples
    --------
    >>> import anndata, torchid
    >>> import torchid.anndata as tl
    >>> X, _, time = torchid.datasets.branching_tree(300, 5, 1, random_state=0)
    >>> adata = anndata.AnnData(X.numpy(), {"early": time.numpy() < 0.2})
    >>> tl.tree(adata, start=("early", True))
    >>> graph, X = tl.get_tree(adata)
    >>> len(graph.lineages())
    2
    """
    entry, X = access.stored(adata, key, "tree"), access.fitted_points(adata, key)
    graph = access.unpack(entry["model"]) if "model" in entry else None
    nodes, edges = np.asarray(entry["nodes"], np.float64), np.asarray(entry["edges"], np.int64)
    if graph is None or not all(
        map(np.array_equal, access.attributes(graph, "nodes edges").values(), (nodes, edges))
    ):
        # The arrays were written by release 0.1, or changed by the user.
        state = {"nodes_": nodes, "edges_": edges, "masses_": np.ones(len(nodes)), "mse_": 0.0, "n_fixed_": 0}
        state |= {
            "n_features_in_": X.shape[1],
            "trimming_radius_": None,
            "period": entry["params"].get("period"),
        }
        graph = torchid.PrincipalGraph._from_state(state)
        graph = graph._edited(X, None, graph._skeleton().nodes, edges, move=False)
    return graph, X


def set_tree(adata: Any, graph: Any, key: str = "tree", *, copy: bool = False) -> Any:
    """Put an edited or other graph in place of the stored `tree`, and place the cells on it anew.

    Pseudotime, fates and trends that came from the earlier graph are removed.

    Parameters
    ----------
    adata : AnnData
        The cells.
    graph : fitted principal graph
        A graph in the space that `get_tree` gives.
    key : str, default="tree"
        The key under which it is stored.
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
    >>> graph, X = tl.get_tree(adata)
    >>> tl.set_tree(adata, graph.prune(X, min_share=0.4))
    >>> adata.uns["tree"]["shape"]
    'line'
    """
    entry, X = access.stored(adata, key, "tree"), access.fitted_points(adata, key)
    _store(adata := access.target(adata, copy), key, entry, graph, X)
    return adata if copy else None


def apply_tree(adata: Any, reference: Any, key: str = "tree", *, copy: bool = False) -> Any:
    """Place a second sample on the reference's `tree`, with the same results as that tool gives.

    Genes are matched by name. The cells are prepared as the reference's were: raw counts by its reduction,
    and for ``X_pca`` by its loadings in ``varm["PCs"]``. Any other representation must be shared by both.

    Parameters
    ----------
    adata : AnnData
        The second sample.
    reference : AnnData
        The sample that holds the graph.
    key : str, default="tree"
        The key under which it is stored.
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
    >>> new = anndata.AnnData(X.numpy()[:5])
    >>> tl.apply_tree(new, adata)
    >>> list(new.obs)
    ['tree_branch', 'tree_node']
    """
    graph, entry = get_tree(reference, key)[0], reference.uns[key]
    name, n_pcs = entry["params"]["use_rep"], entry["params"].get("n_pcs")
    if name not in reference.obsm:
        X = _same_genes(adata, reference, name)
    elif name == "X_pca" and "PCs" in reference.varm and not _same_loadings(adata, reference):
        X = _reference_scores(adata, reference)
    else:
        X = access.matrix(adata, name)
    X = (access.unpack(entry["reduction"]).transform(X) if "reduction" in entry else X)[:, :n_pcs]
    _store(adata := access.target(adata, copy), key, entry, graph, X)
    adata.obsm[f"{key}_points"] = X
    return adata if copy else None


def _same_genes(adata: Any, reference: Any, name: str, needed: Any = slice(None)) -> Any:
    """The sample's matrix, with the ``needed`` genes of the reference in their order."""
    if adata.var_names.equals(reference.var_names):
        return access.matrix(adata, name)[:, needed]
    if not adata.var_names.is_unique:
        raise ValueError(
            "Genes are matched by name, and some names repeat. Run var_names_make_unique() on both."
        )
    genes = reference.var_names[needed]
    if len(lacking := genes.difference(adata.var_names)):
        raise ValueError(
            f"The sample lacks {len(lacking):,} of the reference's genes, such as {lacking[0]!r}. "
            "Fit the tree to the genes that both have."
        )
    return access.matrix(adata, name)[:, adata.var_names.get_indexer(genes)]


def _same_loadings(adata: Any, reference: Any) -> bool:
    """Whether the sample has an ``X_pca`` that no loadings of its own contradict."""
    return "X_pca" in adata.obsm and np.array_equal(
        adata.varm.get("PCs", reference.varm["PCs"]), reference.varm["PCs"]
    )


def _reference_scores(adata: Any, reference: Any) -> np.ndarray:
    loadings, some = np.asarray(reference.varm["PCs"]), slice(_CHECKED_CELLS)
    scores = access.matrix(reference, "X_pca")[some]
    origins = access.matrix(reference, "X")[some] @ loadings - scores
    if np.abs(origins - origins.mean(0)).max() > _PCA_TOLERANCE * np.abs(scores).max():
        raise ValueError(
            "The reference's X_pca is not its X times varm['PCs'], so the sample can't be put in that space. "
            "Give both the same representation, and fit the tree to that."
        )
    used = np.flatnonzero(loadings.any(1))
    values = _same_genes(adata, reference, "X", used)
    if is_counts(values) != is_counts(access.matrix(reference, "X")[some][:, used]):
        raise ValueError(
            "One X holds raw counts and the other does not. Prepare the sample as the reference was."
        )
    return values @ loadings[used] - origins.mean(0)
