import matplotlib.pyplot as plt
import numpy as np
import pytest

from torchid import Hidalgo, ParetoMixture
from torchid.datasets import gaussian_mixture
from torchid.plot import mixture as plot


@pytest.fixture(scope="module")
def case(device):
    X, truth = gaussian_mixture(150, (1, 5), offset=3.0, random_state=0, device=device)
    return Hidalgo(random_state=0).fit(X), X, truth


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_segments_are_drawn_where_the_rows_are(case):
    model, X, _ = case
    drawn = model.plot(X[:, :2]).collections[0]
    first = (drawn.get_facecolors()[:, :3] == plot.class_colors(2)[0, :3]).all(1)
    assert sorted(drawn.get_offsets()[first, 0]) == sorted(X[model.labels_ == 0, 0].tolist())
    variances = np.linalg.eigvalsh(np.cov(X.T.cpu()))[::-1]
    np.testing.assert_allclose(
        model.plot().collections[0].get_offsets().var(0, ddof=1), variances[:2], rtol=1e-3
    )
    with pytest.raises(ValueError, match="300 rows"):
        model.plot(X[:10])


def test_dimensions_are_sorted_within_their_intervals(case):
    intervals, points = plot.plot_dimensions(case[0]).collections[:2]
    heights, ends = points.get_offsets()[:, 1], np.array(intervals.get_segments())[..., 1]
    assert heights.tolist() == sorted(case[0].local_dimension_.tolist())
    assert ((ends[:, 0] <= heights) & (heights <= ends[:, 1])).all()
    pareto = plot.plot_dimensions(ParetoMixture(random_state=0).fit(case[1]))
    assert len(pareto.collections[1].get_offsets()) == 300


def test_coclustering_is_ordered_into_blocks(case):
    image = plot.plot_coclustering(case[0]).images[0].get_array()
    assert image[:140, :140].mean() > 0.95 > 0.05 > image[:140, 160:].mean()


def test_class_names_stay_text(case):
    ax = plot.plot_classes(case[0], np.array(["$\\broken{$", "b"])[case[2].cpu()])
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_xticklabels()] == ["\\$\\broken{\\$", "b"]
    with pytest.raises(ValueError, match="1 to 60 classes"):
        plot.plot_classes(case[0], np.arange(300))


def test_every_chain_has_its_trace(case):
    draws = case[0].draws_["dimensions"]
    lines = plot.plot_traces(case[0]).lines
    assert len(lines) == 2 * len(draws)
    assert lines[-1].get_ydata().tolist() == draws[-1, :, 1].tolist()
    assert len(plot.plot_traces(case[0], name="n_occupied").lines) == len(draws)
