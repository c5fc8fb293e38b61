"""The estimators against scikit-dimension, run here, and against DADApy's recorded answers."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.dimension.record_dadapy import inputs
from torchid import datasets, dimension as ours
from torchid.dimension.estimators.danco import concentration
from torchid.dimension.patches import Patches
from torchid.neighbors import find_neighborhood

DADAPY = json.loads(Path(__file__).with_name("dadapy.json").read_text())
# The peers' own code warns.
pytestmark = pytest.mark.filterwarnings("ignore:::skdim", "ignore:::scipy")


@pytest.fixture(scope="module")
def peer():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("skdim").id


@pytest.fixture(scope="module")
def X():
    return datasets.random_manifold(400, 5, 12, random_state=0, dtype=torch.float64).numpy()


def fit(estimator, X, device):
    return estimator.set_params(device=device).fit(X)


@pytest.mark.parametrize(
    ("estimator", "name", "settings"),
    [
        (ours.TwoNN(), "TwoNN", {}),
        (ours.TwoNN(discard_fraction=0.25), "TwoNN", {"discard_fraction": 0.25}),
        (ours.TwoNN("mle"), "TwoNN", {"method": "mle", "discard_fraction": 0}),
        (ours.TwoNN("mle", discard_fraction=0.1), "TwoNN", {"method": "mle"}),
        (ours.Gride(), "GRIDE", {}),
        (ours.Gride(3, 11), "GRIDE", {"n1": 3, "n2": 11}),
        (ours.CorrInt(), "CorrInt", {}),
        (ours.CorrInt(3, 30), "CorrInt", {"k1": 3, "k2": 30}),
        (ours.FisherS(), "FisherS", {}),
        (ours.ParticipationRatio(), "lPCA", {"ver": "participation_ratio"}),
    ],
    ids=str,
)
def test_global_estimates(peer, X, estimator, name, settings, device):
    expected = getattr(peer, name)(**settings).fit(X).dimension_
    assert fit(estimator, X, device).dimension_ == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("estimator", "name", "settings"),
    [
        (ours.MLE(), "MLE", {}),
        (ours.MOM(), "MOM", {}),
        (ours.MADA(), "MADA", {}),
        (ours.TLE(), "TLE", {}),
        (ours.ESS(12), "ESS", {}),
        (ours.ESS(12, "cosine"), "ESS", {"ver": "b"}),
    ],
    ids=str,
)
def test_pointwise_estimates(peer, X, estimator, name, settings, device):
    expected = getattr(peer, name)(**settings).fit(X, n_neighbors=estimator.k)
    found = fit(estimator, X, device)
    np.testing.assert_allclose(found.dimension_pw_, expected.dimension_pw_, rtol=1e-6)
    assert found.dimension_ == pytest.approx(expected.dimension_, rel=1e-6)


def test_gride_ladder(peer, X, device):
    expected, scales = peer.GRIDE(multiscale=True).fit(X), fit(ours.Gride(), X, device).scales_
    np.testing.assert_array_equal(scales.ranks, 2 * expected.scales_)
    np.testing.assert_allclose(scales.dimensions, expected.dimension_scales_, rtol=1e-6)
    np.testing.assert_allclose(scales.radii, expected.radius_scales_, rtol=1e-6)


def test_mind_ml(peer, X, device):
    # The peer's score has n where ours has n - 1, and its optimiser stops early.
    expected = peer.MiND_ML().fit(X).dimension_
    assert fit(ours.MiND_ML(), X, device).dimension_ == pytest.approx(expected, rel=1 / len(X))


RULES = {
    "fukunaga_olsen": "FO",
    "variance": "ratio",
    "max_gap": "maxgap",
    "kaiser": "Kaiser",
    "broken_stick": "broken_stick",
    "fan": "Fan",
}


@pytest.mark.parametrize("rule", RULES)
def test_pca_rules(peer, X, rule, device):
    theirs = peer.lPCA(RULES[rule], alphaRatio=0.95)
    assert fit(ours.PCA(rule), X, device).dimension_ == theirs.fit(X).dimension_
    expected = np.maximum(theirs.fit_pw(X[:100], n_neighbors=30).dimension_pw_, 1)
    np.testing.assert_array_equal(fit(ours.LocalPCA(30, rule), X[:100], device).dimension_pw_, expected)


def test_any_estimator_pointwise(peer, X, device):
    expected = peer.TwoNN().fit_pw(X[:120], n_neighbors=40).dimension_pw_
    np.testing.assert_allclose(ours.pointwise(ours.TwoNN(device=device), X[:120], 40), expected, rtol=1e-6)


@pytest.mark.parametrize("d", [4, 12])
def test_danco(peer, d, device):
    # The peer hardly leaves whole numbers, and its mean angle jumps: it reads the 12-cube as 11.0.
    cube = np.random.default_rng(d).random((1000, d)) @ np.eye(d, 2 * d)
    expected = peer.DANCo(ver="DANCoFit").fit(cube).dimension_
    found = fit(ours.DANCo(), cube, device).dimension_
    assert found == pytest.approx(expected, abs=1)
    assert found == pytest.approx(d, rel=0.05)


def test_danco_statistics(peer, X, device):
    theirs = peer.DANCo()
    theirs._k = 10
    expected = theirs._dancoDimEstNoCalibration(X, 12)
    neighborhood = find_neighborhood(X, 11, device=device)
    found = concentration(neighborhood.distances, Patches.of(neighborhood))
    # The peer's mean angle jumps by pi where it passes a right angle, so that one is not compared.
    np.testing.assert_allclose(found[::2].cpu(), [expected["dhat"], expected["mu_tau"]], rtol=1 / len(X))


def test_graph_growth(peer, device):
    # The peers fit random subsamples, and one of them rounds.
    square = np.random.default_rng(0).random((400, 2)) @ np.eye(2, 5)
    expected = peer.PH(nsteps=10, subsamples=4, random_state=0).fit(square).dimension_
    assert fit(ours.PH(), square, device).dimension_ == pytest.approx(expected, rel=0.08)
    expected = peer.KNN(4, np.array([20, 40, 80]), M=20, gamma=1, random_state=0).fit(square).dimension_
    assert round(fit(ours.KNNGraph(4), square, device).dimension_) == expected


@pytest.mark.parametrize(
    ("key", "estimator", "data"),
    [
        ("fit", ours.TwoNN(), "gaussian"),
        ("mle", ours.TwoNN("mle"), "gaussian"),
        ("bayes", ours.TwoNN("bayes", prior=(2, 5)), "gaussian"),
        ("binomial", ours.Binomial(20, 0.6), "gaussian"),
        ("periodic", ours.TwoNN(period=1), "box"),
        ("lattice", ours.Lattice(5, 2, period=12), "lattice"),
    ],
)
def test_dadapy_estimates(key, estimator, data, device):
    assert fit(estimator, inputs()[data], device).dimension_ == pytest.approx(DADAPY[key], rel=1e-5)


def test_dadapy_scales(device):
    X = inputs()["gaussian"]
    np.testing.assert_allclose(fit(ours.Gride(), X, device).scales_.dimensions, DADAPY["gride"], rtol=1e-4)
    # DADApy's figures are means over 200 random subsamples, with a standard error of up to 0.6%.
    found = fit(ours.Decimation(), X, device).scales_.dimensions[1:4]
    np.testing.assert_allclose(found, DADAPY["decimation"], rtol=0.02)


def test_dadapy_binary(device):
    found = fit(ours.BID(), inputs()["chain"], device)
    np.testing.assert_allclose([found.dimension_, found.slope_], DADAPY["binary"], rtol=1e-4)


def test_published_line_fits(data_dir, device):
    blobs, strip = np.load(data_dir / "2gaussians_in_2d.npy"), np.loadtxt(data_dir / "Fig1_mobius.dat")
    assert fit(ours.TwoNN(), blobs, device).dimension_ == pytest.approx(1.85491, abs=1e-5)
    assert fit(ours.TwoNN(), strip, device).dimension_ == pytest.approx(2.0065, abs=1e-4)
