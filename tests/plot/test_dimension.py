"""The dimension figures draw the fitted numbers."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist, squareform
from sklearn.exceptions import NotFittedError

import torchid
from torchid.plot.dimension import plot_scales


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def X(device):
    return torchid.datasets.random_manifold(400, 3, 8, random_state=0, device=device)


def test_line_fit(X, ax):
    twonn = torchid.TwoNN().fit(X)
    kept, aside, line = twonn.plot(ax).lines
    assert line.get_ydata()[1] / line.get_xdata()[1] == pytest.approx(float(twonn.dimension_))
    assert kept.get_ydata().max() <= -np.log(0.1) + 1e-9 < aside.get_ydata().min()
    with pytest.raises(ValueError, match="batch"):
        torchid.TwoNN().fit(X.view(2, 200, 8)).plot(ax)


def test_scales(X, ax):
    result = torchid.estimate(X)
    curve, answer, scale = result.plot(ax).lines
    np.testing.assert_array_equal(curve.get_ydata(), result.scales.dimensions.cpu())
    assert answer.get_ydata()[0] == result.dimension
    assert scale.get_xdata()[0] == result.radius
    assert ax.get_title().split() == result.reason.split()


def test_a_lower_bound_leaves_the_curve_in_view(ax):
    result = torchid.estimate(
        squareform(pdist(np.random.default_rng(0).normal(size=(20, 500)))), metric="precomputed"
    )
    assert result.interval[1] == np.inf
    assert "at least" in result.plot(ax).get_legend().get_texts()[1].get_text()
    assert np.isfinite(ax.get_ylim()).all()


@pytest.mark.parametrize("fit", [torchid.estimate, torchid.Gride().fit])
def test_a_batch_has_a_curve_per_cloud(X, ax, fit):
    assert len(fit(X.view(2, 200, 8)).plot(ax).lines) == 2


def test_unfitted_estimators_are_refused(ax):
    for estimator in (torchid.TwoNN(), torchid.Gride()):
        with pytest.raises(NotFittedError):
            estimator.plot(ax)
    with pytest.raises(NotFittedError):
        plot_scales(torchid.Gride(), ax)
