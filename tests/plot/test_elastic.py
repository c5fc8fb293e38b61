import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from tests.elastic.truth import host, sheet, star_data, with_gaps
from torchid import ElasticMap, PrincipalTree
from torchid.plot.graphs import accuracy_complexity, along_pseudotime, graph_on_embedding, graph_on_pca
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


@pytest.fixture(scope="module")
def star():
    X, arm, along = star_data()
    return PrincipalTree(10).fit(X), X, arm, along


def test_a_quantity_gets_a_colour_bar_and_classes_a_natural_order(star):
    tree, X, arm, along = star
    for ax in (tree.plot(X, along), graph_on_pca(tree, X, np.where(arm, along, np.inf))):
        assert ax.get_legend() is None
        assert ax.figure.axes[1].get_ylim() == pytest.approx((0, 1), abs=0.02)
    means = pd.Series(along).groupby(tree.nearest_node(X)).mean()
    expected = plt.get_cmap("viridis")((means - along.min()) / np.ptp(along))
    np.testing.assert_allclose(tree.plot(X, along).collections[-1].get_facecolors(), expected)
    legend = tree.plot(X, np.array(["16C", "2C", "8C"])[arm]).get_legend()
    assert [text.get_text() for text in legend.texts] == ["2C", "8C", "16C"]


def test_a_graph_lies_on_any_embedding_with_arrows_away_from_the_root(star):
    tree, X, arm, along = star
    root = tree.roots(X, (arm == 0) & (along > 0.7))
    ax = graph_on_embedding(tree, X, 5 * X[:, 1::-1], np.array(["a", "$b$", "c"])[arm], root=root)
    ax.figure.canvas.draw()
    drawn = np.array(ax.collections[1].get_segments()) / 5
    np.testing.assert_allclose(drawn, tree.nodes_[tree.edges_][..., 1::-1], atol=0.15)
    assert {text.get_text() for text in ax.texts} == {"root", r"\$b\$", "c", "0", "1", "2", ""}
    arrows = np.array([[text.xyann, text.xy] for text in ax.texts if text.arrow_patch]).reshape(6, 2)
    times = tree.pseudotime(np.c_[arrows[:, ::-1] / 5, np.zeros(6)], root)
    assert (times[1::2] > times[::2]).all()


def test_the_heat_map_orders_features_by_their_peak_or_says_that_none_changes():
    rng = np.random.default_rng(0)
    time = rng.random((300, 1))
    X = np.c_[time, 0.01 * rng.normal(size=(300, 2))]
    tree = PrincipalTree().fit(X)
    root, bumps = tree.roots(X, time < 0.1), np.exp(-(((time - [0.8, 0.2, 0.5]) / 0.15) ** 2))
    ax = tree.trends(X, bumps, root, names=["late", "early", "middle"]).plot()
    assert [text.get_text() for text in ax.get_yticklabels()] == ["early", "middle", "late"]
    np.testing.assert_allclose(ax.images[0].get_array().argmax(1) / 63, [0.2, 0.5, 0.8], atol=0.04)
    assert "No feature" in tree.trends(X, np.ones(300), root).plot().texts[0].get_text()
