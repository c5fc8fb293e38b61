"""Rows that are not independent: repeats, frames in time and stated groups."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.integrate import odeint
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

import torchid
from tests.neighbors.truth import all_distances, array
from torchid.neighbors import TooFewPointsError, count_copies, find_neighborhood


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def flat(n, d, n_features=30, seed=0):
    return noise(n, d, seed=seed) @ np.linalg.qr(noise(n_features, d, seed=seed + 1)).Q.T


def repeated(X, times, sd, shuffled=True):
    """Each row measured some times with noise, and the subject of each measurement."""
    subjects = np.repeat(np.arange(len(X)), times)
    if shuffled:
        subjects = np.random.default_rng(5).permutation(subjects)
    return X[subjects] + sd * noise(len(subjects), X.shape[1], seed=6), subjects


def autoregressive(n, channels, coefficient, seed=0):
    return lfilter([1], [1, -coefficient], noise(n + 100, channels, seed=seed), axis=0)[100:]


def lorenz(n, step):
    def flow(v, _):
        return 10 * (v[1] - v[0]), v[0] * (28 - v[2]) - v[1], v[0] * v[1] - 8 / 3 * v[2]

    return odeint(flow, [-5, -7, 20], step * np.arange(n))


def two_nn(found):
    return float(1 / (found.distances[:, 1] / found.distances[:, 0]).log().mean())


def topics(found):
    return [note.split(":")[0] for note in found.notes]


REPEATS = {
    "triplicates": (flat(666, 5), 3, 0.04),
    "a tenth in triplicate": (flat(1000, 8), 1 + 2 * (np.arange(1000) % 10 == 0), 0.04),
    "two to five visits": (flat(500, 8), 2 + np.arange(500) % 4, 0.04),
    "pairs at 3% noise": (flat(800, 5), 2, 0.012),
    "pairs at 10% noise": (flat(800, 10), 2, 0.058),
    "ten each at 25% noise": (flat(300, 10), 10, 0.144),
    "digits": (load_digits().data[:600], 3, 1.0),
}


@pytest.mark.parametrize("case", REPEATS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_one_row_stands_for_each_subject(case, shuffled, device):
    X, subjects = repeated(*REPEATS[case], shuffled)
    found = find_neighborhood(X, 2, device=device)
    n_subjects, kept = subjects.max() + 1, found.kept
    assert int(found.n_points) == pytest.approx(n_subjects, rel=0.03)
    assert (subjects[kept[found.inverse].tolist()] == subjects).mean() > 0.97
    assert topics(found)[0] == "Repeats"
    once = find_neighborhood(X[np.unique(subjects, return_index=True)[1]], 2, device=device)
    assert two_nn(found) == pytest.approx(two_nn(once), rel=0.1)


SERIES = {
    "autoregressive": (lambda: autoregressive(3000, 8, 0.9), 8),
    "smoothed": (lambda: gaussian_filter1d(noise(5000, 8), 10, axis=0), 8),
    "Lorenz": (lambda: lorenz(10_000, 0.002), 2),
    "short clips": (lambda: np.concatenate([autoregressive(20, 6, 0.97, seed) for seed in range(200)]), 6),
    "one clip among independent rows": (
        lambda: np.r_[noise(2000, 6), 6 * gaussian_filter1d(noise(600, 6, seed=1), 10, axis=0)],
        6,
    ),
    "noisy pairs in order": (lambda: repeated(flat(600, 3, 3), 2, 0.1, False)[0], 3),
}


@pytest.mark.parametrize("case", SERIES)
def test_frames_are_thinned(case, device):
    make, dimension = SERIES[case]
    found = find_neighborhood(make(), 2, device=device)
    assert "Row order" in topics(found)
    assert two_nn(found) == pytest.approx(dimension, rel=0.2)


STEPS = np.linspace(0, 1, 3000)
SHEET = np.random.default_rng(0).random((1500, 2))


def helix(turns, pitch, t=STEPS):
    return np.c_[np.cos(2 * np.pi * turns * t), np.sin(2 * np.pi * turns * t), turns * pitch * t]


UNTOUCHED = {
    "a helix in order": helix(3, 1),
    "a tight coil in order": helix(50, 0.2),
    "a coil sampled at random and sorted": helix(10, 0.3, np.sort(SHEET[:, 0])),
    "a spiral in order": STEPS[:, None] * helix(10, 0)[:, :2],
    "a sine wave": np.c_[30 * STEPS, np.sin(30 * STEPS)],
    "a random walk": noise(2000, 10).cumsum(0),
    "a sorted sheet": SHEET[SHEET[:, 0].argsort()],
    "a jittered grid": np.indices((40, 40)).reshape(2, -1).T + 0.2 * noise(1600, 2),
    "sorted classes": np.repeat(9 * noise(40, 5), 30, 0) + noise(1200, 5, seed=1),
    "a tight cluster": np.r_[flat(2000, 8), 3e-3 * flat(300, 2, seed=2)],
    "a far tighter cluster": np.r_[flat(1000, 8), 1e-7 * flat(300, 2, seed=2)],
    "a small tight cluster": np.r_[flat(1000, 8), 1e-4 * flat(40, 3, seed=2)],
    "a thin line in a blob": np.r_[3 * flat(100, 1, 20), noise(1900, 20, seed=2)],
    "three small blobs": np.repeat(20 * noise(3, 2), 7, 0) + noise(21, 2, seed=1),
}


@pytest.mark.parametrize("case", UNTOUCHED)
def test_curves_sorted_rows_and_clusters_are_left_alone(case, device):
    found = find_neighborhood(UNTOUCHED[case], 2, device=device)
    assert found.n_duplicates == 0
    # Uneven turns that lie close are what a short recording of an oscillation looks like too.
    assert not found.notes or case in ("a spiral in order", "a coil sampled at random and sorted")


def test_a_recording_too_short_to_thin_says_so(device):
    found = find_neighborhood(autoregressive(600, 30, 0.8), 2, device=device)
    assert found.n_duplicates == 0
    assert "too few are independent" in found.notes[0]


def test_shuffled_frames_are_thinned(device):
    X = np.random.default_rng(0).permutation(gaussian_filter1d(noise(3000, 8), 5, axis=0))
    found = find_neighborhood(X, 2, device=device)
    assert topics(found) == ["Row order"]
    assert two_nn(found) == pytest.approx(8, rel=0.2)


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(8, 400), st.booleans())
def test_independent_rows_keep_their_plain_neighbours(seed, d, n, ordered):
    X = noise(n, d, seed=seed)
    X = X[X[:, 0].argsort()] if ordered else X
    np.testing.assert_array_equal(find_neighborhood(X, 3).indices, torchid.knn(X, 3).indices)


def test_the_switch_leaves_all_but_equal_rows(device):
    X = repeated(flat(200, 5), 3, 1e-7)[0]
    found = find_neighborhood(np.r_[X, X[:9]], 2, merge_repeats=False, device=device)
    assert (int(found.n_points), topics(found)) == (600, ["Duplicates"])


def test_a_batch_equals_a_loop(device):
    clouds = np.stack([flat(900, 5, 8), repeated(flat(300, 5, 8), 3, 0.02)[0], autoregressive(900, 8, 0.8)])
    shuffled = np.random.default_rng(0).permutation(gaussian_filter1d(noise(900, 8), 2, axis=0))
    clouds, mask = np.r_[clouds, shuffled[None]], np.arange(900) < np.array([[700], [900], [850], [900]])
    found = find_neighborhood(clouds, 3, mask=mask, device=device)
    assert topics(found) == ["Repeats", "Row order"]
    assert (found.n_duplicates > 0).tolist() == [False, True, True, True]
    for i, cloud in enumerate(clouds):
        alone = find_neighborhood(cloud[mask[i]], 3, device=device)
        torch.testing.assert_close(found.distances[i][found.valid[i]], alone.distances)


def test_every_form_of_the_data_gives_the_same_points(device):
    X = repeated(flat(300, 6), 3, 0.02)[0]
    expected = array(find_neighborhood(X, 2, device=device).kept)
    for data, settings in [
        (X, {"max_queries": 40}),
        (torchid.knn(X, 5, device=device), {}),
        (all_distances(X, X), {"metric": "precomputed"}),
        (kneighbors_graph(X, 30, mode="distance"), {"metric": "precomputed"}),
    ]:
        np.testing.assert_array_equal(
            array(find_neighborhood(data, 2, device=device, **settings).kept), expected
        )


@pytest.mark.parametrize(("n_groups", "size"), [(5, 12), (20, 15)])
def test_small_stated_groups_become_their_first_row(n_groups, size, device):
    X, subjects = repeated(flat(n_groups, 3), size, 0.5)
    names = pd.Series([f"subject {subject}" if subject else None for subject in subjects])
    found = find_neighborhood(X, 2, groups=names, merge_repeats=False, device=device)
    first = np.where(subjects > 0, np.unique(subjects, return_index=True)[1][subjects], np.arange(len(X)))
    np.testing.assert_array_equal(found.kept[found.inverse].tolist(), first)
    assert topics(found) == ["Groups"]


def test_large_stated_groups_never_neighbour_themselves(device):
    X, batches = noise(600, 4), np.arange(600) % 3
    found = find_neighborhood(X, 5, groups=batches, device=device)
    table = np.where(batches[:, None] == batches, np.inf, all_distances(X, X))
    np.testing.assert_array_equal(array(found.indices), table.argsort()[:, :5])
    views, images = repeated(flat(30, 6), 40, 0.05)
    assert find_neighborhood(views, 2, groups=images, device=device).n_points == 30


def on_shards(rank, group, clouds, bounds):
    own = slice(*bounds[rank : rank + 2])
    results = [
        find_neighborhood(X[own], 2, groups=None if groups is None else groups[own], process_group=group)
        for X, groups in clouds
    ]
    return [(array(found.distances), array(found.inverse)) for found in results]


def test_uneven_and_empty_shards_equal_one_process(run_ranks):
    X, subjects = repeated(flat(300, 5), 3, 0.02)
    clouds = [
        (X, None),
        (X, subjects),
        (noise(900, 4), np.arange(900) % 2),
        (autoregressive(900, 8, 0.8), None),
    ]
    results = run_ranks(on_shards, 3, clouds, [0, 400, 400, 900])
    for (X, groups), *parts in zip(clouds, *results, strict=True):
        found = find_neighborhood(X, 2, groups=groups)
        for values, shards in zip((found.distances, found.inverse), zip(*parts, strict=True), strict=True):
            np.testing.assert_array_equal(np.concatenate(shards), values)


def test_copies_are_counted_up_to_the_last_wide_gap():
    lengths = torch.tensor([[0, 0, 1, 2], [1e-9, 1e-5, 1, 2], [0.01, 1, 2, torch.inf], [0, 0, 0, 0]])
    assert count_copies(lengths).tolist() == [2, 2, 0, 4]


def test_bad_input_is_named():
    X = noise(3, 40, 4)
    with pytest.raises(TooFewPointsError) as raised:
        find_neighborhood(X, 5, mask=np.arange(40) < np.array([[4], [40], [5]]))
    assert raised.value.short.tolist() == [True, False, True]
    for data, settings, message in [
        (X[0], {"groups": np.zeros(39)}, "one label a row"),
        (X[0], {"groups": np.zeros(40)}, "of which 1 distinct"),
        (torchid.knn(X[0], 3), {"metric": "cosine"}, "have metric='euclidean'"),
        (torchid.knn(X[0], 3, period=9), {"period": 8}, "have period="),
    ]:
        with pytest.raises(ValueError, match=message):
            find_neighborhood(data, 2, **settings)
