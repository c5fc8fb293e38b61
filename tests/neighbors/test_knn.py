import re

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import torchid
from tests.neighbors.truth import all_distances, array, assert_exact, curved, gaussian, rotated
from torchid.neighbors import Cloud, Space, differences, faiss_loading
from torchid.neighbors.backends import cells, chain as backends, pruning, tiles

G, W = gaussian(), rotated(n_features=96)
RNG = np.random.default_rng(1)
CASES = {
    "plain": W,
    "one row three times": np.r_[W, W[:1], W[:1]],
    "100 rows repeated": np.r_[W, W[:100]],
    "copies that differ in the last bits": np.r_[W, np.nextafter(W[:100], 9)],
    "offset 100": W + 100,
    "offset 1000": W + 1000,
    "one huge feature": W * np.r_[1e4, np.ones(95)].astype(np.float32),
    "tight clusters far apart": np.r_[W[:500] * 0.1, W[500:] * 0.1 + 1e4],
    "tighter clusters in float64": np.r_[G[:500] * 1e-7, G[500:] * 1e-7 + 1e4],
    "tiny": W * np.float32(1e-20),
    "huge": W * np.float32(1e20),
    "one far outlier": np.r_[W, W[:1] * np.float32(1e30)],
    "one column": G[:, :1],
    "constant column": np.c_[G, np.full(1000, 7.0)],
    "fewer rows than features": W[:50],
    "full-rank noise": gaussian(600, 300).astype(np.float32),
    "squares near overflow": G.astype(np.float32) * np.float32(4e18),
    "a prime number of features": gaussian(200, 1031).astype(np.float32),
    "rows of several runs": gaussian(200, 3000).astype(np.float32),
    "heavy tails": RNG.standard_cauchy((1000, 12)).astype(np.float32),
}
TIED = {
    "grid": np.indices((20, 20)).reshape(2, -1).T,
    "integers": RNG.integers(0, 10, (1000, 5)).astype(np.uint8),
    "few distinct rows": RNG.integers(0, 2, (1500, 3)).astype(np.float32),
    "all rows equal": np.ones((300, 4)),
    "all distances equal": np.eye(150, dtype=np.float32),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_brute_force(case, backend, device):
    assert_exact(torchid.knn(CASES[case], 3, backend=backend, device=device), CASES[case], n_rows=60)


@pytest.mark.parametrize("case", TIED)
def test_ties_go_to_the_lower_index(case, backend, device):
    table, indices = assert_exact(torchid.knn(TIED[case], 5, backend=backend, device=device), TIED[case])
    np.testing.assert_array_equal(indices, table.argsort(1, kind="stable")[:, :5])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_of_extreme_scale(scale, device):
    plain, scaled = (torchid.knn(X, 3, device=device) for X in (G, G * scale))
    np.testing.assert_allclose(scaled.distances, plain.distances * scale, rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_floors_hold_beyond_the_range_of_float32(scale, backend, device):
    """Rounding can't tell the tight cluster's points apart, and its floors must say so."""
    X = np.r_[1e-5 * gaussian(300, 20) + 30, gaussian(300, 20, seed=1) - 30] * scale
    assert_exact(torchid.knn(X, 3, backend=backend, device=device), X, n_rows=600)


@pytest.mark.usefixtures("small_cells")
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**16),
    n=st.sampled_from([7, 130, 400]),
    d=st.sampled_from([1, 3, 12]),
    n_features=st.sampled_from([2, 17, 160]),
    k=st.integers(1, 6),
    offset=st.sampled_from([0, 3, 1e3, 1e6]),
    scale=st.sampled_from([1e-18, 1e-3, 1, 1e15]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    copies=st.sampled_from([0, 0.1, 0.9]),
    lattice=st.booleans(),
    separate=st.booleans(),
)
def test_any_offset_scale_dtype_copies_and_ties(
    backend, device, seed, n, d, n_features, k, offset, scale, dtype, copies, lattice, separate
):
    rng = np.random.default_rng(seed)
    X = curved(2 * n, d, n_features, seed).astype(float)
    X = np.round(3 * X) if lattice else X
    X[: int(copies * n)] = X[rng.integers(0, n, int(copies * n))]
    X, queries = torch.tensor((X + offset) * scale, device=device).to(dtype).chunk(2)
    queries = queries if separate else None
    assert_exact(torchid.knn(X, k, backend=backend, queries=queries), X, queries=queries, n_rows=n)


@pytest.mark.parametrize("backend", ["faiss", "torch", "low precision"], indirect=True)
@pytest.mark.parametrize(("d", "k"), [(2, 2), (7, 3)])
def test_pruning_skips_most_pairs_and_no_neighbour(backend, device, d, k, monkeypatch):
    monkeypatch.setattr(
        tiles, "cell_count", lambda *sizes: pruning.cell_count(*sizes[:-1], torch.device("cpu"))
    )
    kept, within = [], cells.Cells.within

    def counted(self, reach):
        for columns in within(self, reach):
            kept.append(len(columns))
            yield columns

    monkeypatch.setattr(cells.Cells, "within", counted)
    X = curved(8000, d, 16)
    assert_exact(torchid.knn(X, k, backend=backend, device=device), X, n_rows=150)
    assert np.mean(kept) < 0.6 * len(X)


@pytest.mark.parametrize("backend", ["auto", "faiss"], indirect=True)
@pytest.mark.slow
def test_dense_surface_in_float32(backend, device):
    u, v = np.random.default_rng(0).uniform(0, 6, (2, 40_000))
    X = np.c_[u * np.cos(u), v, u * np.sin(u)].astype(np.float32)
    assert_exact(torchid.knn(X, 2, backend=backend, device=device), X, n_rows=100)


@pytest.mark.parametrize(
    ("X", "metric", "period"),
    [
        (W + 50, "cosine", None),
        (np.r_[G, 3 * G[:50]], "cosine", None),
        (W[:300] + 50, "manhattan", None),
        (G, "manhattan", 1.5),
        (G.astype(np.float32), "euclidean", 1.5),
        (G[:, :2] - 1e-18, "euclidean", [0.5, np.inf]),
        (gaussian(300, 14), "euclidean", 1.0),
        (RNG.integers(0, 2, (800, 40)).astype(bool), "hamming", None),
        (RNG.integers(0, 4, (800, 12)), "hamming", None),
    ],
)
def test_other_metrics(X, metric, period, backend, device):
    if (backend, metric) == ("kdtree", "hamming"):
        with pytest.raises(ValueError, match="does not support"):
            torchid.knn(X, 4, metric, backend)
    else:
        assert_exact(
            torchid.knn(X, 4, metric, backend, period=period, device=device), X, metric, period, n_rows=100
        )


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("n_features", [1024, 1031, 100_000])
def test_float32_sums_of_many_equal_terms(n_features, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(differences, "faiss_is_safe", lambda: False)
    X = np.float32(0.1) * (np.random.default_rng(0).random((20, n_features)) < 0.5)
    assert_exact(torchid.knn(X, 3), X)


def test_float64_lengths_that_differ_in_their_last_bits_keep_their_order(device):
    X = np.r_[0, 1 + 2.0**-52 * np.random.default_rng(0).permutation(500)][:, None]
    found = torchid.knn(X, 400, device=device)
    np.testing.assert_array_equal(found.indices[0], X[:, 0].argsort()[1:401])


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_faiss_is_not_used_unasked_where_it_can_crash(platform, monkeypatch):
    monkeypatch.setattr(faiss_loading.sys, "platform", platform)
    assert not faiss_loading.faiss_is_safe.__wrapped__()


def test_knots_of_near_copies_need_no_pass_over_all_pairs(device, monkeypatch):
    monkeypatch.delattr(backends.Direct, "propose")
    X = np.repeat(curved(100, 8, 24), 40, 0).astype(float) * (1 + 1e-12 * gaussian(4000, 24))
    assert_exact(torchid.knn(X, 3, backend="torch", device=device), X)


def test_precomputed_equals_coordinates(device):
    direct = torchid.knn(G, 4, device=device)
    found = torchid.knn(all_distances(G, G), 4, "precomputed", device=device)
    np.testing.assert_array_equal(found.indices, direct.indices)
    np.testing.assert_allclose(found.distances, direct.distances, rtol=1e-12)
    new = gaussian(30, seed=5)
    found = torchid.knn(all_distances(G, G), 4, "precomputed", queries=all_distances(new, G), device=device)
    assert_exact(found, G, queries=new)


def test_queries_keep_their_own_precision(device):
    queries = W[:40].astype(float) + 1e-9
    assert_exact(torchid.knn(W, 2, queries=queries, device=device), W, queries=queries)


@pytest.mark.parametrize("backend", ["auto", "low precision"], indirect=True)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_masked_batch_equals_a_loop(backend, metric, device):
    clouds = np.stack([W[:200], W[200:400] * 1e-9, np.round(W[400:600] * 8) + 1, W[600:800] + 1e3])
    mask = np.random.default_rng(0).random((4, 200)) < np.array([[1], [0.5], [0.9], [0.05]])
    clouds[~mask] = np.nan
    found = torchid.knn(
        clouds.reshape(2, 2, 200, -1), 3, metric, backend, mask=mask.reshape(2, 2, -1), device=device
    )
    distances, indices = found.distances.reshape(4, 200, 3), found.indices.reshape(4, 200, 3)
    for cloud, present, d, i in zip(clouds, mask, distances, indices, strict=True):
        alone = torchid.knn(cloud[present], 3, metric, device=device)
        np.testing.assert_array_equal(d[present], alone.distances)
        np.testing.assert_array_equal(i[present], np.flatnonzero(present)[alone.indices])
        assert np.isinf(d[~present]).all()
        assert (i[~present] == -1).all()


@pytest.mark.usefixtures("small_cells")
@pytest.mark.parametrize("n_present", [5, 2500])
def test_blocks_of_columns(backend, n_present, device):
    X, queries = gaussian(3100, 40), gaussian(50, 40, seed=1)
    found = torchid.knn(
        X, 3, backend=backend, queries=queries, mask=np.arange(3100) < n_present, device=device
    )
    assert_exact(found, X[:n_present], queries=queries)


@pytest.mark.usefixtures("small_cells")
def test_mask_with_pruning(backend, device):
    X, mask = curved(2000, 3, 12), np.random.default_rng(0).random(2000) < 0.6
    found = torchid.knn(X, 3, backend=backend, mask=mask, device=device)
    np.testing.assert_allclose(
        found.distances[mask], np.sort(all_distances(X[mask], X[mask]))[:, 1:4], rtol=1e-5
    )


@pytest.mark.parametrize("X", [W + 100, TIED["integers"]])
@pytest.mark.parametrize("budget", [2**17, 2**21])
def test_any_chunk_size_gives_identical_results(X, budget, device):
    X = X[:300]
    whole = torchid.knn(X, 4, device=device)
    with torchid.memory_budget(budget):
        chunked = torchid.knn(X, 4, device=device)
    np.testing.assert_array_equal(chunked.distances, whole.distances)
    np.testing.assert_array_equal(chunked.indices, whole.indices)


@pytest.mark.parametrize("backend", ["auto", "compiled scan"], indirect=True)
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_reduced_matmul_precision_and_autocast(backend, precision, device):
    X = torch.tensor(np.r_[W[:500], W[500:] + 3], device=device)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device.type):
            found = torchid.knn(X, 3)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_exact(found, X)


TIGHT = np.r_[W[:800] * 0.02, W[:800] * 0.02 + 1]


@pytest.mark.parametrize("backend", ["low precision"], indirect=True)
@pytest.mark.parametrize(("precision", "second"), [("highest", "float32"), ("high", "float64")])
def test_the_chain_takes_float32_only_while_it_is_whole(backend, precision, second, device, rounds):
    torch.set_float32_matmul_precision(precision)
    try:
        assert_exact(torchid.knn(TIGHT, 3, backend=backend, device=device), TIGHT, n_rows=50)
    finally:
        torch.set_float32_matmul_precision("highest")
    dtypes = [re.search(r"torch\.b?(float\d+)", line)[1] for line in rounds()]
    assert list(dict.fromkeys(dtypes))[:2] == ["float16", second]


@pytest.mark.parametrize("backend", ["auto", "torch", "compiled scan"], indirect=True)
@pytest.mark.parametrize("variable", [True, False])
def test_float32_products_that_a_library_silently_lowers(backend, variable, monkeypatch):
    """oneDNN's variable does this. Where it is set, even products too small to show it count as lowered."""

    class Lowered(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            product = operation.overloadpacket.__name__ in ("mm", "bmm", "baddbmm_")
            if product and args[-1].dtype == torch.float32 and args[-2].shape[-2] > 64 * variable:
                args = (*args[:-2], *(factor.bfloat16().float() for factor in args[-2:]))
            return operation(*args, **(kwargs or {}))

    if variable:
        monkeypatch.setenv("DNNL_DEFAULT_FPMATH_MODE", "BF16")
    with Lowered():
        found = torchid.knn(TIGHT, 3, backend=backend)
    assert_exact(found, TIGHT, n_rows=200)


@pytest.mark.parametrize("backend", ["low precision"], indirect=True)
def test_float16_accumulation_changes_nothing(backend, device):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert_exact(torchid.knn(W[:300], 3, backend=backend, device=device), W[:300], n_rows=50)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("shape", [(2, 30, 7), (2, 7, 30), (1, 1, 90)])
def test_no_call_measures_more_pairs_than_rocm_can(shape, monkeypatch):
    sizes, cdist = [], torch.cdist
    monkeypatch.setattr("torchid.neighbors.space._MOST_PAIRS", 40)
    monkeypatch.setattr(torch, "cdist", lambda *job: sizes.append(cdist(*job).numel()) or cdist(*job))
    queries, points = (torch.tensor(gaussian(shape[0] * n, seed=n)).view(shape[0], n, -1) for n in shape[1:])
    assert torch.equal(Space("manhattan").all_lengths(queries, points), cdist(queries, points, 1))
    assert max(sizes) <= 40


def test_the_default_device_is_ignored(backend, device):
    with torch.device("meta"):
        found = torchid.knn(G, 3, backend=backend, device=device)
    assert_exact(found, G)


def test_results_follow_the_input_and_nothing_else_changes(device):
    X = W[:200].copy()
    X.flags.writeable = False
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    expected = torchid.knn(X, 2, device=device)
    assert isinstance(expected.distances, np.ndarray)
    for other in (
        X.tolist(),
        np.asfortranarray(X),
        X[::-1][::-1],
        X.astype(">f4"),
        scipy.sparse.csr_array(X),
    ):
        np.testing.assert_array_equal(torchid.knn(other, 2, device=device).indices, expected.indices)
    found = torchid.knn(torch.tensor(X, device=device), 2)
    assert (found.distances.device, found.distances.dtype) == (device, torch.float32)
    np.testing.assert_array_equal(array(found.distances), expected.distances)
    np.testing.assert_array_equal(X, W[:200])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"metric": "manhattan"}, {"period": 2.0}])
def test_distances_carry_a_gradient(options, device):
    X = torch.tensor(gaussian(12, 3), device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda X: torchid.knn(X, 2, **options).distances, X, nondet_tol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_approximate_search_reports_its_recall(metric):
    pytest.importorskip("faiss")
    X = gaussian(3000, 48).astype(np.float32)
    found, exact = torchid.knn(X, 10, metric, exact=False), torchid.knn(X, 10, metric)
    recall = (found.indices[:, :, None] == exact.indices[:, None]).any(-1).mean()
    assert 0.93 < recall < 1
    assert found.recall == pytest.approx(recall, abs=0.02)
    assert (found.distances >= exact.distances).all()


def with_cell(value):
    X = G.copy()
    X[7, 3] = X[9, 0] = value
    return X


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (with_cell(np.nan), {}, "NaN at row 7, column 3"),
        (with_cell(-np.inf), {}, "inf at row 7, column 3"),
        (np.stack([G, with_cell(np.nan)]), {}, "row 7, column 3 of cloud 1"),
        (G[:3], {}, "at least 4 points; got n_samples=3"),
        (G[:0], {}, "0 sample"),
        (G[0], {}, "must have shape"),
        ([[1, 2], [3]], {}, "rectangular"),
        (G * 1j, {}, "Complex"),
        (G, {"mask": np.arange(1000) < 2}, "n_samples=2"),
        (G, {"mask": np.ones(5)}, "mask must have shape"),
        (G, {"metric": "l7"}, "metric must be one of"),
        (G, {"period": [1, 2]}, "period must be"),
        (G, {"queries": G[:, :2]}, "queries need"),
        (np.abs(G), {"metric": "precomputed"}, "square"),
        (np.abs(np.corrcoef(G[:9])), {"metric": "precomputed"}, "not similarities"),
        (np.r_[G, 0 * G[:1]], {"metric": "cosine"}, "Row 1000 of X is all zeros"),
        (np.float32([[-3e38], [3e38], [2e38], [1e38]]), {}, "overflow"),
        (np.stack([G, G]), {"backend": "faiss"}, "one cloud on the CPU"),
    ],
)
def test_bad_input_names_its_cause(X, options, message, device):
    with pytest.raises(ValueError, match=message):
        torchid.knn(X, 3, device=device, **options)


def test_a_result_that_cannot_fit_is_refused(device):
    with pytest.raises(MemoryError, match="GB"):
        torchid.knn(np.arange(2e6)[:, None], 1_999_999, device=device)


@pytest.mark.parametrize("n_clouds", [1, 2])
def test_a_group_holds_none_of_its_own_neighbours(n_clouds, device):
    X, rng = gaussian(200 * n_clouds).reshape(n_clouds, 200, -1), np.random.default_rng(0)
    labels, mask = rng.integers(3, size=X.shape[:2]), rng.random(X.shape[:2]) < 0.9
    points, groups, present = (torch.tensor(values, device=device) for values in (X, labels, mask))
    indices = Cloud(points).grouped(groups).restricted(present).neighbors(4)[1]
    for cloud in range(n_clouds):
        allowed = (labels[cloud] != labels[cloud, :, None]) & mask[cloud]
        table = np.where(allowed, all_distances(X[cloud], X[cloud]), np.inf)
        np.testing.assert_array_equal(array(indices[cloud]), table.argsort()[:, :4])
