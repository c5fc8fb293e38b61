"""`estimate` on manifolds of known dimension, on awkward input, and in what it tells the user."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy import sparse
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_iris, load_sample_image, load_wine
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.neighbors import kneighbors_graph

import torchid
from benchmarks import dimension_accuracy as accuracy
from torchid import datasets
from torchid.dimension import ESTIMATE_K
from torchid.dimension.auto.measurement import distance_matrix
from torchid.dimension.auto.quadrics import quadric_distance
from torchid.dimension.auto.spectra import gaussian_ratio

G = np.random.default_rng(0).normal(size=(1000, 5))
W = (G @ np.linalg.qr(np.random.default_rng(1).normal(size=(256, 5)))[0].T).astype(np.float32)
STEPS = np.linspace(0, 20, 3000)
GRID = np.indices((20, 20)).reshape(2, -1).T


@pytest.fixture(scope="module")
def estimate(device):
    return lambda X, **settings: torchid.estimate(X, device=device, **settings)


def topics(result):
    return [note.split(":")[0] for note in result.notes]


@pytest.mark.parametrize("d", [8, 12])
def test_one_dominant_bend_is_not_surely_a_dimension(estimate, d):
    rng = np.random.default_rng(d)
    X = cdist(rng.normal(size=(900, d)), 2 * rng.normal(size=(3 * d, d)))
    for result in estimate(X), estimate(cdist(X, X), metric="precomputed"):
        assert result.interval[0] <= d <= result.interval[1] <= d + 1


def test_the_distance_to_a_quadric_has_its_closed_form():
    """Rows at a radius of 1 + e lie e from the sphere, and the nearest quadric of a Gaussian is 0.71 away."""
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(50_000, 4))
    shell = Z / np.linalg.norm(Z, axis=1, keepdims=True) * rng.normal(1, 0.02, (len(Z), 1))
    assert quadric_distance(torch.tensor(shell)) == pytest.approx(0.02, rel=0.02)
    assert quadric_distance(torch.tensor(Z)) == pytest.approx(0.5**0.5, rel=0.03)


@pytest.mark.slow
def test_the_benchmark_manifolds(estimate):
    errors, covered = {True: [], False: []}, []
    for name, manifold in datasets.BENCHMARKS.items():
        result = estimate(datasets.benchmark(name, random_state=0))
        errors[manifold.standard].append(abs(float(result.dimension) / manifold.dimension - 1))
        covered.append(bool(result.interval[0] <= manifold.dimension <= result.interval[1]))
    assert np.mean(errors[True]) <= 0.015
    assert np.mean(errors[False]) <= 0.03
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.slow
def test_random_networks(estimate, noise):
    truths = np.array([2, 5, 12, 24, 40])
    found = [
        float(estimate(datasets.random_manifold(2500, d, 100, noise=noise, random_state=0)).dimension)
        for d in truths
    ]
    assert np.abs(found / truths - 1).mean() <= 0.065


def test_a_fractal_is_not_rounded(estimate):
    corners = np.array([[0, 0], [1, 0], [0.5, 0.87]])[np.random.default_rng(0).integers(3, size=(24, 4000))]
    gasket = np.tensordot(0.5 ** np.arange(24), corners, 1)
    result = estimate(gasket)
    assert result.dimension == pytest.approx(np.log2(3), rel=0.08)
    assert result.method == "ratios"


def test_a_fractal_with_a_smooth_direction_is_not_rounded(estimate):
    result = estimate(accuracy.henon(np.random.default_rng(0)))
    assert result.dimension == pytest.approx(1.26, rel=0.08)


def test_strong_curvature_is_not_read_as_the_span(estimate):
    left, right = np.random.default_rng(0).normal(size=(2, 2500, 6, 2))
    result = estimate((left @ right.mT).reshape(2500, 36))
    assert result.interval[0] <= 20 <= result.interval[1]
    assert result.dimension == pytest.approx(20, rel=0.2)


@pytest.mark.parametrize("variances", [np.ones(4), np.ones(40), 1 / np.arange(1, 61)])
def test_the_flat_yardstick_predicts_a_gaussians_ratios(variances):
    X = np.random.default_rng(0).normal(size=(2500, len(variances))) * variances**0.5
    measured = torchid.Gride(max_rank=16).fit(X).scales_.dimensions[1:].mean()
    assert gaussian_ratio(variances, 2 / 2500) == pytest.approx(measured, rel=0.06)


def test_a_thin_tube_is_not_mistaken_for_noise(estimate):
    u, v = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 4000, 1))
    assert estimate(np.hstack([(1 + 0.1 * np.cos(v)) * accuracy.circles(u), 0.1 * np.sin(v)])).dimension == 2


def test_the_plateau_above_noise(estimate):
    sheet = np.c_[
        datasets.swiss_roll(5000, random_state=0)[0], np.random.default_rng(0).normal(0, 0.15, (5000, 30))
    ]
    result = estimate(sheet)
    assert torchid.TwoNN().fit(sheet).dimension_ > 8
    assert (result.dimension, topics(result)) == (2, ["Noise at small scales", "Units"])
    assert result.radius > result.scales.radii[1]


def test_the_noisy_moebius_strip(estimate, data_dir):
    strip = np.loadtxt(data_dir / "Fig1_mobius.dat")
    assert (
        estimate(np.c_[strip, np.random.default_rng(0).uniform(-0.01, 0.01, (len(strip), 47))]).dimension == 2
    )


AWKWARD = {
    "tiny": (G.astype(np.float32) * 1e-20, 5),
    "huge": (G.astype(np.float32) * 1e20, 5),
    "beyond squares": (G * 1e200, 5),
    "offset": (W + 1000, 5),
    "far clusters": (np.vstack([W[:500], W[500:] + 1e4]), 5),
    "an outlier": (np.vstack([G, np.full((1, 5), 1e7)]), 5),
    "few rows": (W[:50], 5),
    "one column": (G[:, :1], 1),
    "constant column": (np.c_[G, np.ones(1000)], 5),
    "unequal units": (G * [1, 2, 4, 8, 16], 5),
    "heavy tails": (np.random.default_rng(0).standard_t(2, (1000, 5)), 5),
    "grid": (GRID, 2),
    "turned grid": (GRID @ W[:2], 2),
    "evenly spaced": (np.arange(200)[:, None], 1),
    "helix at even steps": (np.c_[np.cos(STEPS), np.sin(STEPS), STEPS / 5], 1),
    "sine at even steps": (np.c_[STEPS, np.sin(STEPS)], 1),
    "sparse integers": (np.random.default_rng(0).integers(10, size=(1000, 5)), 5),
    "dense integers": (np.random.default_rng(0).integers(10, size=(20_000, 5)), 5),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_input(estimate, name):
    X, d = AWKWARD[name]
    result = estimate(X)
    assert result.dimension == pytest.approx(d, rel=0.05)
    assert result.interval[0] <= d <= result.interval[1]
    assert np.isfinite(result.scales.intervals).all()


@pytest.mark.parametrize(("d", "n_features"), [(5, 5), (10, 30), (20, 20)])
@pytest.mark.parametrize(("count", "size"), [(3, 300), (10, 100), (20, 60)])
def test_separate_clusters_read_the_dimension_within_them(estimate, d, n_features, count, size):
    rng = np.random.default_rng(0)
    X = np.repeat(100 * rng.normal(size=(count, n_features)), size, 0)
    X[:, :d] += rng.normal(size=(len(X), d))
    result = estimate(X)
    assert result.dimension == pytest.approx(d, rel=0.1)
    assert any(note.startswith("Clusters") for note in result.notes)


@pytest.mark.parametrize("d", [5, 10, 20])
@pytest.mark.parametrize("law", ["lognormal", "standard_cauchy", "pareto"])
def test_long_tails_do_not_hide_directions(estimate, law, d):
    draw = getattr(np.random.default_rng(0), law)
    result = estimate(draw(2, (2000, d)) if law == "pareto" else draw(size=(2000, d)))
    assert result.interval[1] == d
    assert d > 10 or result.dimension == d


def test_patches_of_a_photograph_are_not_surely_a_line_of_brightness(estimate):
    patches = extract_patches_2d(
        load_sample_image("china.jpg").mean(2), (5, 5), max_patches=4000, random_state=0
    )
    result = estimate(patches.reshape(4000, 25))
    assert result.interval[1] > 8
    assert result.method == "ratios"


@pytest.mark.parametrize("merge", [True, False])
def test_many_small_groups_of_replicates_are_noise_on_their_surface(estimate, merge):
    rng = np.random.default_rng(0)
    sites = np.c_[rng.random((400, 2)), np.zeros((400, 8))]
    result = estimate(np.repeat(sites, 20, 0) + 1e-3 * rng.normal(size=(8000, 10)), merge_repeats=merge)
    assert result.dimension == 2
    assert not any(note.startswith("Clusters") for note in result.notes)


# Each file, with the range in which its curve is read.
ACTIVATIONS = {"dinov2_layer1_cls": (10, 15), "distilgpt2_h0_mean": (25, 33), "minilm_sentences": (19, 25)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_real_activations_give_one_answer_at_any_size(estimate, data_dir, name):
    X = np.random.default_rng(0).permutation(np.load(data_dir / f"{name}.npy"))
    results = [estimate(X[:n]) for n in (500, 1500, len(X))]
    found, (low, high) = [result.dimension for result in results], ACTIVATIONS[name]
    assert low < min(found) < max(found) < min(high, 1.2 * min(found))
    assert all(result.method == "ratios" and result.dimension % 1 for result in results)
    assert ("Close relatives" in topics(results[-1])) == (name == "minilm_sentences")


def test_the_digits_are_steady_and_read_on_their_curve(estimate):
    X, rng = load_digits().data, np.random.default_rng(0)
    results = [estimate(rng.permutation(X)[:n]) for n in (500, 1437, 1797)]
    found = [result.dimension for result in results]
    assert max(found) < 1.15 * min(found)
    assert all(min(r.scales.dimensions) < r.dimension < max(r.scales.dimensions) for r in results)


def test_a_whole_number_needs_a_gap(estimate):
    rng = np.random.default_rng(0)
    tapering = estimate(rng.normal(size=(800, 200)) / np.arange(1, 201))
    assert (tapering.method, tapering.dimension % 1 > 0) == ("ratios", True)
    assert tapering.interval[0] < tapering.dimension < tapering.interval[1]
    curved = estimate(datasets.random_manifold(800, 4, 200, random_state=0).numpy())
    assert (curved.method, curved.interval.tolist()) == ("spectrum", [4, 4])
    assert "gap after 4 directions" in curved.reason


def people(n):
    rng = np.random.default_rng(0)
    return np.c_[
        rng.lognormal(10.5, 0.5, n),
        rng.lognormal(9, 0.8, n),
        rng.normal([45, 26, 1.7, 0.05], [12, 4, 0.1, 0.01], (n, 4)),
    ]


@pytest.mark.parametrize(
    ("X", "held"),
    [
        (people(1000), 6),
        (people(1000).astype(np.float32), 6),
        (load_wine().data, 6),
        (G * [1, 1, 1, 1, 1e-4], 5),
    ],
)
def test_an_answer_that_depends_on_units_is_not_sure(estimate, X, held):
    result, standardized = estimate(X), estimate(X / X.std(0))
    assert result.interval[0] <= result.dimension < held <= result.interval[1]
    quoted = float(re.search(r"standardised they give ([\d.]*\d)", result.notes[-1])[1])
    assert quoted == pytest.approx(standardized.dimension, rel=0.05)
    assert "Units" not in topics(standardized)


def test_units_that_change_nothing_leave_the_answer_sure(estimate):
    X = datasets.swiss_roll(1000, random_state=0)[0].numpy() @ W[:3, :8] * [1, 1, 1, 1, 1, 1, 0.1, 1e-3]
    result = estimate(np.c_[X, np.full(1000, 0.1)])
    assert (result.interval.tolist(), result.notes) == ([2, 2], [])


@pytest.mark.parametrize("n", [12, 30, 100])
def test_few_rows_of_many_features_give_a_lower_bound(estimate, n):
    X = np.random.default_rng(0).normal(size=(n, 2000))
    result = estimate(X)
    assert (result.lower_bound, result.interval[1], result.method) == (True, 2000, "ratios")
    assert n / 2 < result.interval[0] <= result.dimension < n
    assert "at least" in result.notes[-1]
    assert estimate(cdist(X, X), metric="precomputed").interval[1] == np.inf
    assert not estimate(X[:, :3] @ X[:3]).lower_bound


def test_hamming_distances_give_one_answer_however_they_come(estimate):
    rng = np.random.default_rng(0)
    # Signs keep the direction of 5 latent variables, which has 4 dimensions.
    for codes, d in (G[:600] @ rng.normal(size=(5, 256)) > 0, 4), (rng.random((600, 20)) < 0.5, 20):
        direct = estimate(codes, metric="hamming")
        given = estimate(cdist(codes, codes, "hamming"), metric="precomputed")
        assert direct.dimension == pytest.approx(given.dimension, rel=1e-3)
        assert direct.dimension == pytest.approx(d, rel=0.1)


def test_repeats_are_merged_unasked_or_as_stated(estimate):
    rng = np.random.default_rng(0)
    subjects = rng.permutation(np.arange(1200) // 3)
    X = G[subjects] @ rng.normal(size=(5, 30)) / 5**0.5 + 0.04 * rng.normal(size=(1200, 30))
    found, stated = estimate(X), estimate(X, groups=subjects.astype(str), merge_repeats=False)
    assert (found.dimension, topics(found)[0]) == (5, "Repeats")
    assert (stated.dimension, stated.n_points, topics(stated)[0]) == (5, 400, "Groups")
    assert estimate(X, merge_repeats=False).n_points == 1200


def test_a_time_series_is_read_across_time(estimate):
    result = estimate(lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(5000, 30)), axis=0))
    assert result.dimension == pytest.approx(30, rel=0.1)
    assert topics(result)[0] == "Row order"


def test_large_groups_are_kept_apart_at_every_scale(estimate):
    clips = np.arange(1000) % 2
    X = np.c_[G, 1.5 * clips]
    result = estimate(X, groups=clips, merge_repeats=False)
    assert result.scales.radii.min() > 1.5 > estimate(X).scales.radii.min()


def test_sparse_rows_stay_sparse(estimate):
    places = np.random.default_rng(0).choice(3_000_000, 5, replace=False)
    X = sparse.csr_array((G.ravel(), (np.arange(5000) // 5, np.tile(places, 1000))), (1000, 3_000_000))
    result, dense = estimate(X), estimate(G)
    assert result.dimension == 5
    np.testing.assert_allclose(result.scales.dimensions, dense.scales.dimensions)
    uneven = sparse.block_diag([sparse.csr_array(G[:150, :1] + 9), G[:150]], "csr")
    assert estimate(uneven).dimension == pytest.approx(estimate(uneven.toarray()).dimension, rel=0.01)


def test_a_neighbour_graph_gives_the_plain_reading(estimate):
    result = estimate(kneighbors_graph(G, 15, mode="distance"), metric="precomputed")
    assert result.dimension == pytest.approx(5, rel=0.1)
    assert (result.scales.ranks.tolist(), topics(result)[0]) == ([2, 4, 8, 15], "Neighbours only")


@pytest.mark.slow
def test_wide_data_hold_no_matrix_beyond_the_budget(estimate, monkeypatch):
    X = G[:400] @ np.random.default_rng(0).normal(size=(5, 900))
    expected, sizes = estimate(X), []
    monkeypatch.setattr(
        "torchid.dimension.auto.api.distance_matrix",
        lambda cloud: sizes.append(cloud.size) or distance_matrix(cloud),
    )
    with torchid.memory_budget(8 * 400**2):
        result = estimate(X)
    assert result.dimension == expected.dimension == 5
    assert max(sizes, default=0) < 400
    np.testing.assert_allclose(result.scales.radii, expected.scales.radii)


def test_a_list_of_ragged_clouds_is_a_batch(estimate):
    clouds = [G[:300], G[:2], W[:200] * 0, G[:400, :2], G[:0]]
    with pytest.warns(UserWarning, match="Clouds 1, 2, 4 have too few distinct rows"):
        result = estimate(clouds)
    np.testing.assert_array_equal(result.dimension, [5, np.nan, np.nan, 2, np.nan])
    np.testing.assert_array_equal(result.scales[3].radii, estimate(clouds[3]).scales.radii)
    assert np.isnan(result.interval[1]).all()
    pairs = estimate([G[:300], G[:200]], groups=[np.arange(300) // 2, np.arange(200)])
    assert pairs.n_points.tolist() == [150, 200]


def test_bits(estimate):
    # The corners of a 16-cube lie on a 15-sphere, and their patches are as thin as the sphere's.
    bits = np.random.default_rng(0).integers(2, size=(1000, 16)).astype(bool)
    result = estimate(bits)
    assert 15 <= result.dimension <= 16
    assert result.interval[0] <= 16 <= result.interval[1]
    assert estimate(np.tile(bits[:150], 25)).dimension == pytest.approx(estimate(bits[:150]).dimension)
    assert estimate(np.tile(bits, 3), metric="hamming").dimension == pytest.approx(result.dimension)


def test_notes(estimate):
    assert estimate(G).notes == []
    repeated = estimate(np.vstack([G, G[:100] * (1 + 1e-7)]))
    assert (repeated.dimension, repeated.n_duplicates, topics(repeated)) == (5, 100, ["Repeats"])
    assert topics(estimate(GRID)) == ["Ties"]
    assert topics(estimate(datasets.benchmark("M12_Norm", random_state=0))) == ["Few points"]
    assert "No plateau" in topics(estimate(load_digits().data))
    mixed = estimate(datasets.gaussian_mixture(1000, (2, 9), offset=3, random_state=0)[0])
    assert "Regions differ in dimension" in topics(mixed)
    assert mixed.interval[0] <= 2 < 7 < mixed.interval[1]
    assert 3 <= estimate(load_iris().data).dimension <= 4


@pytest.mark.parametrize("n", [3, 4, 6, 11])
def test_a_handful_of_points_claims_little(estimate, n):
    result = estimate(G[:n])
    assert result.interval.tolist() == [1, 5]
    assert "Few points" in topics(result)


def test_other_ways_to_give_the_same_data(estimate):
    X = datasets.random_manifold(1200, 10, 16, curvature=2, random_state=0, dtype=torch.float64).numpy()
    expected = estimate(X)
    with torchid.memory_budget(2**20):
        streamed = estimate(X)
    others = [estimate(torchid.knn(X, k)) for k in (3, ESTIMATE_K)]
    for result in (streamed, estimate(cdist(X, X), metric="precomputed"), *others):
        np.testing.assert_allclose(
            [result.dimension, *result.interval], [expected.dimension, *expected.interval]
        )
        np.testing.assert_allclose(result.scales.dimensions, expected.scales.dimensions)


def test_wide_data_give_the_answer_of_their_span(estimate):
    X = datasets.random_manifold(200, 6, 12, curvature=2, random_state=0, dtype=torch.float64).numpy()
    X = X[np.r_[0:200, 0:20]]
    wide = X @ np.linalg.qr(np.random.default_rng(0).normal(size=(900, 12)))[0].T + 100
    expected, result = estimate(X), estimate(wide)
    assert (result.dimension, result.n_duplicates) == (pytest.approx(expected.dimension), 20)
    np.testing.assert_allclose(result.scales.radii, expected.scales.radii)


def test_metrics(estimate):
    rng = np.random.default_rng(0)
    box = estimate(rng.random((1500, 3)), period=1)
    assert box.dimension == 3
    np.testing.assert_allclose(box.scales.dimensions[box.scales.ranks < 600], 3, rtol=0.12)
    assert estimate(G, metric="cosine").dimension == 4
    assert estimate(G, metric="manhattan").dimension == 5


def test_a_batch_of_tensors(device):
    X = torch.tensor(np.stack([G[:400], G[400:800] * [1, 1, 0, 0, 0]]), device=device)
    mask = torch.arange(400, device=device) < torch.tensor([[400], [300]], device=device)
    result = torchid.estimate(X, mask=mask)
    assert result.dimension.device == result.scales[1].radii.device == device
    assert (result.dimension.tolist(), result.n_points.tolist()) == ([5, 2], [400, 300])
    assert torch.equal(result.scales[1].dimensions, torchid.estimate(X[1, :300]).scales.dimensions)


@settings(max_examples=5)
@given(seed=st.integers(0, 2**31), scale=st.floats(1e-6, 1e6))
def test_symmetries(estimate, seed, scale):
    rng = np.random.default_rng(seed)
    X = datasets.random_manifold(200, 6, 12, curvature=2, random_state=seed, dtype=torch.float64).numpy()
    moved = scale * (X @ np.linalg.qr(rng.normal(size=(12, 12)))[0] + rng.normal(size=12))
    state, copy = torch.get_rng_state(), moved.copy()
    first, second = estimate(X), estimate(moved)
    np.testing.assert_allclose(
        [second.dimension, *second.interval], [first.dimension, *first.interval], rtol=1e-6
    )
    assert second.radius == pytest.approx(scale * first.radius)
    assert first.interval[0] <= estimate(rng.permutation(X)).dimension <= first.interval[1]
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(moved, copy)


@pytest.mark.parametrize(
    ("X", "settings", "message"),
    [
        (np.ones((30, 3)), {}, "n_samples=30, of which 1 distinct"),
        (G[:2], {}, "at least 3"),
        (G[:0], {}, "empty"),
        (G[:, 0], {}, "Reshape"),
        (np.stack([G, G * np.nan]), {}, "cloud 1.*NaN at row 0"),
        (np.stack([G, G]), {"mask": np.ones(1000)}, "mask must have shape"),
        ([G[:2], G[:1]], {}, "no cloud of the batch"),
        (G, {"groups": [0, 1]}, "groups"),
        (G, {"confidence": 1}, "confidence"),
        (G, {"max_queries": 3}, "max_queries"),
    ],
)
def test_bad_input_is_named(estimate, X, settings, message):
    with pytest.raises(ValueError, match=message):
        estimate(X, **settings)
