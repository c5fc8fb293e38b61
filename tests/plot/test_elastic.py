import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from tests.elastic.truth import host, sheet, star_data, with_gaps
from torchid import ElasticMap, PrincipalTree
from torchid.plot.graphs import accuracy_complexity, along_pseudotime, graph_on_pca
from torchid.plot.maps import net


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_flat_map_shows_the_coordinates_and_literal_labels(device):
    X = torch.tensor(sheet(100), device=device)
    emap = ElasticMap((4, 3)).fit(X)
    ax = emap.plot(X, ["$a^$", "_b"] * 50, color="classes")
    ax.figure.canvas.draw()
    np.testing.assert_allclose(
        np.sort(ax.collections[-1].get_offsets(), 0), np.sort(host(emap.transform(X)), 0)
    )
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$a^\$", "_b"]


@pytest.mark.parametrize(
    ("topology", "color", "label"),
    [
        ("ring", "density", "density"),
        ("sphere", 1, "feature 1"),
        ("cube", lambda P: P[:, 0], "value"),
        ("torus", np.arange(100), "value"),
    ],
)
def test_colourings_on_other_topologies(topology, color, label):
    X = with_gaps(sheet(100))
    ax = ElasticMap(5 if topology != "sphere" else 20, topology=topology).fit(X).plot(X, color=color)
    assert np.ptp(ax.collections[0].get_array()) > 0
    assert ax.figure.axes[1].get_xlabel() == label


def test_only_knn_colourings_have_an_uncertainty():
    X = sheet(100)
    emap = ElasticMap((4, 3)).fit(X)
    assert (
        emap.plot(X, X[:, 0] > 0, color="classes", uncertainty=True).collections[0].get_array().max() == 0.4
    )
    with pytest.raises(ValueError, match="uncertainty"):
        emap.plot(X, color=0, uncertainty=True)


def test_principal_views_keep_lengths(device):
    X = torch.tensor(star_data()[0], device=device)
    tree = PrincipalTree(10).fit(X)
    lengths = tree.adjacency(lengths=True).sum() / 2
    for line, rel in (
        (graph_on_pca(tree, X).lines[0].get_data(), 1e-2),
        (net(tree, X).lines[0].get_data_3d(), 1e-9),
    ):
        assert np.nansum(np.linalg.norm(np.diff(line), axis=0)) == pytest.approx(lengths, rel=rel)


def test_growth_and_pseudotime():
    frame = pd.DataFrame(star_data()[0], columns=list("xyz"))
    tree = PrincipalTree(10).fit(frame)
    assert list(accuracy_complexity(tree).lines[0].get_ydata()) == tree.history_["geometric"]
    ax = along_pseudotime(tree, frame, "y", tree.leaves_[0])
    assert (ax.get_ylabel(), len(ax.lines)) == ("y", 2)


def test_a_far_out_row_does_not_shrink_a_trimmed_fit_to_a_dot():
    X = np.r_[star_data()[0], [[1e6, 0, 0]]]
    assert np.ptp(graph_on_pca(PrincipalTree(8, trimming_radius=1).fit(X), X).get_xlim()) < 5
    assert np.ptp(ElasticMap(8, topology="line", trimming_radius=1).fit(X).plot(X).get_ylim()) < 5


def test_a_trend_in_pseudotime_keeps_its_slope_to_the_ends():
    X = np.linspace(0, 1, 300)[:, None]
    tree = PrincipalTree(5).fit(X)
    time, trend = along_pseudotime(tree, X, 0, tree.leaves_[0]).lines[0].get_data()
    known = tree.pseudotime(X, tree.leaves_[0])
    np.testing.assert_allclose(trend, np.polyval(np.polyfit(known, X[:, 0], 1), time), atol=0.005)
    assert np.ptp(trend) > 0.98
