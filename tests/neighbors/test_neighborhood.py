import io

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris

import torchid
from tests.neighbors.truth import all_distances, array, curved, gaussian, rotated
from torchid.neighbors import find_neighborhood

G, W = gaussian(), rotated()


def jitter(X, size, seed=3):
    return X + size * np.random.default_rng(seed).normal(size=X.shape)


def through_text(X):
    return np.loadtxt(io.StringIO("\n".join(" ".join(f"{x:.7g}" for x in row) for row in X)))


LAST_BITS = np.r_[W, W[:100] * np.float32(1 + 2e-7)]
# Each starts with 1,000 distinct rows; the rest are copies.
COPIED = {
    "one": np.r_[G, G[:1]],
    "one twice": np.r_[G, G[:1], G[:1]],
    "a hundred": np.r_[G, G[:100]],
    "one a thousand times": np.r_[G, G[[5] * 1000]],
    "negative zero": np.r_[np.c_[G, np.zeros(1000)], np.c_[G[:9], -np.zeros(9)]],
    "last bits": LAST_BITS,
    "last bits, widened": LAST_BITS.astype(float),
    "last bits, as text": through_text(LAST_BITS[:, :40]),
    "one near-copy": np.r_[G, jitter(G[:1], 1e-6)],
    "bfloat16 rounding": np.r_[W, torch.tensor(W[:200]).bfloat16().float().numpy()],
    "all rows twice": np.r_[G, jitter(G, 1e-6)],
    "all rows five times": np.r_[G, jitter(np.tile(G, (4, 1)), 1e-6)],
    "near-copies twelve times": np.r_[G, jitter(np.repeat(G[:40], 12, 0), 1e-7)],
    "float16 rounding, unevenly": np.r_[G, jitter(np.repeat(G[:60], 120 // np.arange(1, 61), 0), 3e-4)],
    "a near-copy thirty times": np.r_[G, jitter(G[[0, 1, 2] * 30], 1e-7)],
    "a near-copy 300 times": np.r_[G, jitter(G[[0] * 300], 1e-7)],
    "near and exact": np.r_[G, G[:50], np.tile(jitter(G[:50], 1e-7), (2, 1))],
    "in a plane": np.r_[G[:, :2], jitter(G[:100, :2], 1e-7)],
}


@pytest.mark.parametrize("case", COPIED)
def test_copies_are_merged(case, device):
    k = (2, 20, 2, 128)[list(COPIED).index(case) % 4]
    X = COPIED[case]
    found = find_neighborhood(X, k, device=device)
    assert (found.n_points, found.n_duplicates) == (1000, len(X) - 1000)
    np.testing.assert_array_equal(array(found.kept), np.arange(1000))
    table = all_distances(X[:100], X[:1000])
    np.testing.assert_allclose(array(found.distances)[:100], np.sort(table)[:, 1 : k + 1], rtol=1e-5)
    np.testing.assert_array_equal(array(found.inverse)[1000:], all_distances(X[1000:], X[:1000]).argmin(1))


RNG = np.random.default_rng(0)
DISTINCT = {
    "a line": RNG.random((8000, 1)),
    "a plane": RNG.random((8000, 2)),
    "a line beside a blob": np.r_[np.c_[G[:, :1], np.zeros((1000, 8))], gaussian(1000, 9) + 3],
    "two tight clusters": np.r_[G[:500] * 1e-3, G[500:] * 1e-3 + 1e4],
    "a tight cluster far away": np.r_[G[:500], G[500:] * 1e-2 + 1e4],
    "many small clusters": jitter(np.repeat(G[:60], 20, 0), 1e-3),
    "heavy tails": RNG.standard_cauchy((3000, 4)),
    "a pair of outliers": np.r_[G, G[:2] + 1e6],
    "a grid": np.indices((20, 20)).reshape(2, -1).T,
    "digits": load_digits().data,
}


@pytest.mark.parametrize("case", DISTINCT)
@pytest.mark.slow
def test_real_neighbours_are_not_merged(case, device):
    assert find_neighborhood(DISTINCT[case], 2, device=device).n_duplicates == 0


def test_a_sample_judges_groups_against_all_the_distinct_rows(device):
    X = jitter(np.repeat(G[:100], 40, 0), 1e-7)
    assert find_neighborhood(X, 2, max_queries=500, device=device).n_points == 100


def test_iris_has_one_copy(device):
    found = find_neighborhood(load_iris().data, 2, device=device)
    assert found.n_duplicates == 1
    nearest = found.per_input(found.distances[:, 0])
    assert len(nearest) == 150
    assert nearest[101] == nearest[142] > 0


def test_other_spaces_have_their_own_copies(device):
    X = np.r_[G, 7 * G[:40]]
    assert find_neighborhood(X, 2, metric="cosine", device=device).n_duplicates == 40
    assert find_neighborhood(np.r_[G, G[:40] + 3], 2, period=3.0, device=device).n_duplicates == 40
    X = COPIED["near and exact"]
    found = find_neighborhood(all_distances(X, X), 2, metric="precomputed", device=device)
    torch.testing.assert_close(found.distances, find_neighborhood(G, 2, device=device).distances)
    np.testing.assert_array_equal(array(found.kept), np.arange(1000))


def test_a_batch_masks_what_one_cloud_removes(device):
    clouds = np.stack(
        [G[:300], np.r_[G[:250], G[:50]], np.r_[G[:100], jitter(np.tile(G[:100], (2, 1)), 1e-7)]]
    )
    mask = np.arange(300) < np.array([[200], [300], [300]])
    found = find_neighborhood(clouds, 3, mask=mask, device=device)
    assert found.n_points.tolist() == [200, 250, 100]
    assert found.n_duplicates.tolist() == [0, 50, 200]
    assert found.distances.isfinite().all()
    for i, cloud in enumerate(clouds):
        alone = find_neighborhood(cloud[mask[i]], 3, device=device)
        torch.testing.assert_close(found.distances[i][found.valid[i]], alone.distances)
        torch.testing.assert_close(found.inverse[i][mask[i]], alone.inverse)


@pytest.mark.parametrize("known_k", [1, 4, 9])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_neighbors_stand_in_for_the_data(known_k, metric, device):
    X = COPIED["near and exact"]
    known = torchid.knn(X, known_k, metric, device=device)
    before = known.distances.copy()
    found = find_neighborhood(known, 4, device=device)
    torch.testing.assert_close(
        found.distances, find_neighborhood(G, 4, metric=metric, device=device).distances
    )
    np.testing.assert_array_equal(known.distances, before)


@pytest.mark.parametrize(
    "case", ["a hundred", "one a thousand times", "all rows twice", "near-copies twelve times"]
)
def test_a_sample_of_queries_sees_no_copies(case, device):
    found = find_neighborhood(COPIED[case], 3, max_queries=200, device=device)
    torch.testing.assert_close(found.distances, find_neighborhood(G, 3, device=device).distances[found.rows])
    assert len(found.distances) == 200


def test_a_small_sample_leaves_out_its_few_repeats_and_searches_no_further(device):
    plain = find_neighborhood(np.r_[G, G[:1] + 9], 2, max_queries=60, device=device).rows.tolist()
    found = find_neighborhood(np.r_[G, jitter(G[plain[:1]], 1e-7)], 2, max_queries=60, device=device)
    assert found.rows.tolist() == [row for row in plain[1:] if row < 1000]
    assert found.n_duplicates == 0


def test_hashing_finds_the_copies_of_large_data(device):
    X = curved(300, 3, 6)
    found = find_neighborhood(
        X[np.r_[:300, np.random.default_rng(0).integers(0, 300, 40_000)]], 2, device=device
    )
    assert found.n_duplicates == 40_000
    torch.testing.assert_close(found.distances, find_neighborhood(X, 2, device=device).distances)


def test_k_is_capped_only_when_asked(device):
    X = np.r_[G[:64], G[:5]]
    assert find_neighborhood(X, 100, min_k=2, device=device).distances.shape == (64, 63)
    with pytest.raises(ValueError, match="n_samples=69, of which 64 distinct"):
        find_neighborhood(X, 64, device=device)
    with pytest.raises(ValueError, match="n_samples=50, of which 1 distinct"):
        find_neighborhood(np.ones((50, 3)), 2, device=device)
