"""The simulated data have the dimension, shape and randomness that they claim."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats

import torchid
from torchid import datasets

GENERATORS = [
    datasets.random_manifold,
    datasets.swiss_roll,
    datasets.gaussian_mixture,
    datasets.manifold_mixture,
    datasets.branching_tree,
    lambda n, **settings: datasets.benchmark("M4_Nonlinear", n, **settings),
]


def parts(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("generate", GENERATORS)
def test_a_seed_gives_the_same_data_on_any_device(generate, device):
    state = torch.get_rng_state()
    here, host = (parts(generate(50, noise=0.1, random_state=3, device=where)) for where in (device, None))
    assert all(a.device == device and torch.equal(a.cpu(), b) for a, b in zip(here, host, strict=True))
    assert not torch.equal(parts(generate(50))[0], parts(generate(50))[0])
    assert parts(generate(50, dtype=torch.float64))[0].dtype == torch.float64
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="n_points"):
        generate(0)
    with pytest.raises(MemoryError, match="GB"):
        generate(10**13)


@pytest.mark.parametrize("name", datasets.BENCHMARKS)
def test_benchmarks_follow_the_peer(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = pytest.importorskip("skdim").datasets.BenchmarkManifolds(random_state=0)
    d, n_features, _ = peer.truth.loc[name]
    assert datasets.BENCHMARKS[name][:2] == (d, n_features)
    theirs, ours = (
        peer.generate(name, 2000, n_features, d),
        datasets.benchmark(name, 2000, random_state=0).numpy(),
    )
    rng = np.random.default_rng(0)
    # Distances to random landmarks test the joint law; the level allows for 24 x 8 tests.
    for landmark in theirs.mean(0) + theirs.std(0) * rng.normal(size=(8, n_features)):
        assert (
            stats.ks_2samp(
                *(np.linalg.norm(X - landmark, axis=1) for X in (ours, theirs)), method="asymp"
            ).pvalue
            > 1e-4
        )


def test_mixture_components_have_their_dimensions():
    X, labels = datasets.gaussian_mixture([200, 300], (2, 4), offset=3, random_state=0)
    assert labels.bincount().tolist() == [200, 300]
    assert [np.linalg.matrix_rank(X[labels == j] - 3 * j) for j in (0, 1)] == [2, 4]
    X, labels = datasets.manifold_mixture(1500, (2, 4), random_state=0)
    np.testing.assert_allclose(
        [torchid.MLE(5).fit(X[labels == j]).dimension_ for j in (0, 1)], [2, 4], rtol=0.1
    )
    with pytest.raises(ValueError, match="doesn't fit"):
        datasets.random_manifold(10, 5, 4)


def test_latent_coordinates_describe_the_points():
    X, (t, y) = (
        part if i == 0 else part.T for i, part in enumerate(datasets.swiss_roll(100, random_state=0))
    )
    torch.testing.assert_close(X, torch.stack([t * t.cos(), y, t * t.sin()], 1), atol=1e-4, rtol=0)
    X, branches, path = datasets.branching_tree(500, 4, 2, noise=0, random_state=0)
    assert branches.unique().tolist() == [0, 1, 2, 3, 4]
    torch.testing.assert_close(X[branches == 0].norm(dim=1), path[branches == 0])
    assert (X.norm(dim=1) <= path + 1e-5).all()
    assert 2 <= path[branches == 4].min() < path.max() <= 3


def test_noise_is_relative_to_the_spread():
    clean, noisy = (datasets.random_manifold(noise=noise, random_state=0) for noise in (0, 0.1))
    assert float((noisy - clean).std() / clean.var(0).mean().sqrt()) == pytest.approx(0.1, rel=0.02)
