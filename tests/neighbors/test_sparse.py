"""Sparse rows, and a user's own neighbours."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

import torchid
from tests.neighbors.truth import assert_exact, curved
from torchid.inputs import as_tensor
from torchid.numerics import sparse_gram
from torchid.sparse import SparseRows, row_keys, used_columns


def text(n_rows, n_features, n_words, seed=0):
    """Counts of words that follow Zipf's law, with two rare ones in every row."""
    rng = np.random.default_rng(seed)
    words = (n_features ** rng.random((n_rows, n_words)) - 1).astype(int)
    words[:, :2] = rng.integers(n_features, size=(n_rows, 2))
    at = np.arange(words.size) // n_words, words.ravel()
    return scipy.sparse.csr_array((np.ones(words.size), at), (n_rows, n_features))


@pytest.fixture
def never_dense(monkeypatch):
    """Fails on a dense copy of more than a few rows."""
    dense = SparseRows.contiguous

    def checked(rows):
        assert rows.shape[:-1].numel() <= 64 or rows.shape[-1] <= 64 or rows.graph
        return dense(rows)

    monkeypatch.setattr(SparseRows, "contiguous", checked)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    metric=st.sampled_from(["euclidean", "cosine", "manhattan"]),
    n_words=st.sampled_from([2, 12]),
    k=st.sampled_from([1, 5, 60]),
    values=st.sampled_from(["counts", "weights", "near copies", "offset", "huge"]),
    dtype=st.sampled_from([np.float32, np.float64]),
    queries=st.sampled_from([None, "sparse", "dense"]),
    compiled_from=st.sampled_from([0, 3000]),
)
def test_equals_brute_force(
    device, seed, metric, n_words, k, values, dtype, queries, compiled_from, monkeypatch
):
    monkeypatch.setattr("torchid.neighbors.sparse._COMPILED_POINTS", compiled_from)
    rng, X = np.random.default_rng(seed), text(200, 400, n_words, seed).toarray()
    X *= 1 if values == "counts" else rng.lognormal(size=400) * (1e15 if values == "huge" else 1)
    X[:40] = X[rng.integers(100, 103, 40)] * (1 + 1e-6 * rng.random((40, 400)) * (values == "near copies"))
    X[:, 7] += 1e4 * (values == "offset")
    X = X.astype(dtype)
    dense = None if queries is None else X[::5]
    asked = scipy.sparse.csc_matrix(dense) if queries == "sparse" else dense
    found = torchid.knn(scipy.sparse.csr_array(X), k, metric, queries=asked, device=device)
    assert found.distances.dtype == dtype
    assert_exact(found, X, metric, queries=dense)
    if values == "counts":
        np.testing.assert_array_equal(found.indices, torchid.knn(X, k, metric, queries=dense).indices)


@pytest.mark.usefixtures("never_dense")
def test_rows_too_many_to_be_dense_are_searched_as_they_are():
    X = text(2000, 3_000_000, 20).astype(np.float32)
    found = torchid.knn(X, 5, "cosine")
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(X.astype(float)).kneighbors()[0]
    np.testing.assert_allclose(found.distances, expected, rtol=1e-6)
    assert (found.points != X).nnz == 0


@pytest.mark.parametrize("dense", [False, True])
def test_codes_with_many_copies_tie_in_index_order(dense, monkeypatch):
    monkeypatch.setattr("torchid.neighbors.sparse._COMPILED_POINTS", 0)
    labels, mask = np.random.default_rng(0).zipf(1.5, 900) % 200, np.arange(900) % 9 > 0
    X = 0.1 * np.eye(200)[labels]
    found = torchid.knn(X if dense else scipy.sparse.csr_array(X), 4, mask=mask)
    apart = np.where(mask & ~np.eye(900, dtype=bool), labels != labels[:, None], 2)
    np.testing.assert_array_equal(found.indices[mask], apart.argsort(kind="stable")[mask, :4])


def test_masked_sparse_rows_may_hold_nan(device):
    X, mask = text(300, 500, 8), np.arange(300) % 3 > 0
    X.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN at row 0"):
        torchid.knn(X, 3)
    found, alone = torchid.knn(X, 3, "cosine", mask=mask, device=device), torchid.knn(X[mask], 3, "cosine")
    np.testing.assert_array_equal(found.indices[mask], np.flatnonzero(mask)[alone.indices])


def test_a_sparse_tensor_gives_tensors():
    X = text(100, 500, 8).toarray()
    assert torch.equal(
        torchid.knn(torch.tensor(X).to_sparse(), 3).indices, torchid.knn(torch.tensor(X), 3).indices
    )


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[3:9],
        lambda x: x[None][:, torch.tensor([4, 4, 1])],
        lambda x: x.index_select(0, torch.arange(6)).view(2, 3, -1).flatten(0, -2),
        lambda x: x[torch.arange(20) > 7][..., ::3],
        lambda x: x[:, torch.tensor([9, 2])].detach().clone(),
        lambda x: copy.deepcopy(pickle.loads(pickle.dumps(x[2:]))),
    ],
)
def test_selecting_keeps_rows_sparse(select):
    X = text(20, 30, 4)
    rows, dense = select(as_tensor(X)), select(torch.tensor(X.toarray()))
    assert isinstance(rows, SparseRows)
    assert torch.equal(rows + 1, dense + 1)
    with pytest.raises(RuntimeError, match="read-only"):
        rows.mul_(2)


def test_patches_keep_their_geometry_in_the_columns_that_they_use():
    patches = as_tensor(text(30, 5000, 6))[torch.arange(30).view(5, 6)]
    narrow = used_columns(patches)
    assert narrow.shape[-1] <= 36
    assert torch.equal(narrow @ narrow.mT, patches @ patches.mT)


@given(seed=st.integers(0, 2**16), density=st.sampled_from([0, 0.002, 0.05, 1]))
def test_rotated_patches_keep_their_inner_products_in_fewer_columns(seed, density):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4, 6, 300)) * (rng.random((4, 6, 300)) < density)
    narrow = used_columns(as_tensor(scipy.sparse.csr_array(X.reshape(24, -1))).view(X.shape), rotate=True)
    assert narrow.shape[-1] <= 6 + ((X != 0).sum(1) > 1).sum(1).max()
    np.testing.assert_allclose(narrow @ narrow.mT, X @ X.swapaxes(1, 2), atol=1e-12)


def test_sparse_inner_products_survive_a_column_far_from_zero():
    X = text(60, 500, 6).toarray().astype(float)
    X[:, 0] += 1e9
    centred = X - X.mean(0)
    np.testing.assert_allclose(sparse_gram(scipy.sparse.csr_array(X)), centred @ centred.T, atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda X: torchid.Hidalgo(2, random_state=0).fit(X).dimensions_,
        lambda X: torchid.dimension.TLE().fit(X[:300]).score_samples(X[300:]),
        lambda X: torchid.estimate(X, metric="cosine").dimension,
    ],
)
def test_no_later_step_makes_the_rows_dense(use, monkeypatch):
    monkeypatch.setattr("torchid.mixture.selection.segments.SAMPLE_SIZE", 200)
    narrow = scipy.sparse.csr_array(np.r_[curved(200, 2, 8), curved(200, 5, 8) + 3][np.arange(400) * 7 % 400])
    wide = scipy.sparse.csr_array((narrow.data, 10_000 * narrow.indices, narrow.indptr), (400, 80_000))
    expected, sizes, densify = use(narrow.toarray()), [0], SparseRows.contiguous
    monkeypatch.setattr(
        SparseRows, "contiguous", lambda rows: sizes.append(rows.shape[:-1].numel()) or densify(rows)
    )
    np.testing.assert_allclose(use(wide), expected, rtol=0.02)
    assert max(sizes) <= 16


def test_row_keys_tell_equal_rows_from_those_that_hash_alike():
    X = scipy.sparse.csr_array([[1, 0, 0], [0, 2, 0], [1, 1e-30, 0], [0, 2, 0], [0, 0, 0], [0, 0, 0]])
    assert row_keys(as_tensor(X)).flatten().tolist() == [0, 1, 2, 1, 4, 4]


POINTS = np.r_[curved(400, 3, 8), curved(400, 3, 8)[:1]].astype(float)


def test_absent_entries_of_a_graph_are_not_neighbours(device):
    graph, expected = kneighbors_graph(POINTS, 15, mode="distance"), torchid.knn(POINTS, 10)
    found = torchid.knn(graph, 10, "precomputed", device=device)
    np.testing.assert_allclose(found.distances, expected.distances, rtol=1e-9)
    mask = np.arange(401) % 10 > 0
    masked = torchid.knn(graph, 2, "precomputed", mask=mask, device=device)
    np.testing.assert_array_equal(masked.indices, torchid.knn(POINTS, 2, mask=mask).indices)
    with pytest.raises(ValueError, match="16 neighbours are needed, but the graph holds only 15"):
        torchid.knn(graph, 16, "precomputed")


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("with_itself", [False, True])
def test_arrays_of_another_library(metric, with_itself):
    search = NearestNeighbors(n_neighbors=6 + with_itself, metric=metric).fit(POINTS[:400])
    distances, indices = search.kneighbors(POINTS[:400] if with_itself else None)
    found = torchid.Neighbors.from_arrays(distances[:, ::-1], indices[:, ::-1], metric)
    expected = torchid.knn(POINTS[:400], 6, "cosine" if metric == "cosine" else "euclidean")
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(
        found.distances, expected.space.to_lengths(torch.tensor(expected.distances)), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, i: torchid.knn((d, i), 2), "from_arrays"),
        (lambda d, i: torchid.knn([i, d], 2), "from_arrays"),
        (lambda d, i: torchid.Neighbors.from_arrays(i, d), "in that order"),
        (lambda d, i: torchid.Neighbors.from_arrays(d[:9], i[:9]), "its own row"),
        (lambda d, i: torchid.Neighbors.from_arrays(d, i[:, [0, 0, 1, 2, 3]]), "twice"),
        (lambda d, i: torchid.Neighbors.from_arrays(-d, i), "Negative"),
        (lambda d, i: torchid.Neighbors.from_arrays(d * np.nan, i), "NaN"),
    ],
)
def test_misread_arrays_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*NearestNeighbors().fit(POINTS).kneighbors())
