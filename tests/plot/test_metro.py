import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits

import torchid
from torchid.plot.metro import metro_map


@pytest.fixture(scope="module")
def digits():
    X, labels = load_digits(return_X_y=True)
    return torchid.PrincipalTree(n_nodes=50, branching_penalty=0.0).fit(X), X, labels


def test_pies_of_the_digits_are_to_scale_and_apart(digits):
    tree, X, labels = digits
    ax = metro_map(tree, X, labels, Figure().add_subplot())
    flat, owners = tree.metro_layout(), tree.nearest_node(X)
    pairs, counts = np.unique(np.c_[owners, labels], axis=0, return_counts=True)
    radii, areas = np.zeros(len(flat)), []
    for (node, _), path in zip(pairs, ax.collections[-1].get_paths(), strict=True):
        x, y = (1e3 * (path.vertices - flat[node])).T
        radii[node] = np.hypot(x[0], y[0]) / 1e3
        x, y = type(path)(np.c_[x, y], path.codes).to_polygons()[0].T
        areas.append(abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]))
    np.testing.assert_allclose(areas / counts, areas[0] / counts[0], rtol=0.01)
    a, b = np.triu_indices(len(flat), 1)
    assert (radii[a] + radii[b] < pdist(flat)).all()
    assert radii.max() > 0.02 * np.ptp(flat, axis=0).max()
    assert [text.get_text() for text in ax.get_legend().texts] == list("0123456789")


def test_many_classes_are_named_beside_their_pies_as_plain_text(digits):
    tree, X, _ = digits
    owners = tree.nearest_node(X)
    ax = metro_map(tree, X, [f"_$\\{node}$" for node in owners], Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert len(ax.texts) == len(ax.get_legend().texts) == len(set(owners))


def test_without_labels_each_owner_is_one_disc(digits):
    tree, X, _ = digits
    ax = metro_map(tree, X, ax=Figure().add_subplot())
    assert len(ax.collections[-1].get_paths()) == len(set(tree.nearest_node(X)))
    assert ax.get_legend() is None
