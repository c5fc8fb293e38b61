from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy.spatial.distance import cdist, pdist

from torchid.elastic.graphs.metro import metro_layout


def random_tree(n_nodes, chain, spread, seed):
    """Each node hangs from the last with probability ``chain``; log edge lengths have this ``spread``."""
    rng = np.random.default_rng(seed)
    nodes, edges = np.zeros((n_nodes, 4)), []
    for node in range(1, n_nodes):
        parent = node - 1 if rng.random() < chain else rng.integers(node)
        step = rng.normal(size=4)
        nodes[node] = nodes[parent] + step / np.linalg.norm(step) * np.exp(spread * rng.uniform(-1, 1))
        edges.append((parent, node))
    names = rng.permutation(n_nodes)
    return nodes[names.argsort()], names[np.array(edges)]


def layout(nodes, edges):
    return metro_layout(torch.as_tensor(nodes), torch.as_tensor(edges)).numpy()


def lengths(points, edges):
    return np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1)


def crossings(flat, edges):
    """Counted in exact arithmetic."""
    exact = [tuple(map(Fraction, point)) for point in flat]
    low, high = flat[edges].min(1), flat[edges].max(1)

    def side(a, b, c):
        (ax, ay), (bx, by), (cx, cy) = exact[a], exact[b], exact[c]
        return (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)

    count = 0
    for i, j in zip(
        *np.triu((low[:, None] <= high).all(2) & (high[:, None] >= low).all(2), 1).nonzero(), strict=True
    ):
        (a, b), (c, d) = edges[i], edges[j]
        if len({a, b, c, d}) == 4:
            count += side(a, b, c) * side(a, b, d) <= 0 and side(c, d, a) * side(c, d, b) <= 0
    return count


def angles_at(node, flat, edges):
    others = edges[:, ::-1][edges == node]
    bearings = np.sort(np.arctan2(*(flat[others] - flat[node]).T))
    return np.diff(bearings, append=bearings[0] + 2 * np.pi)


def test_the_crossing_count_sees_a_cross():
    square = np.array([[0.0, 0], [1, 1], [0, 1], [1, 0]])
    assert crossings(square, np.array([[0, 1], [2, 3]])) == 1
    assert crossings(square, np.array([[0, 2], [1, 3]])) == 0


@settings(max_examples=25)
@given(st.integers(2, 150), st.floats(0, 1), st.floats(0, 3), st.integers(0, 10**6))
def test_trees_keep_their_lengths_and_never_cross(n_nodes, chain, spread, seed):
    nodes, edges = random_tree(n_nodes, chain, spread, seed)
    flat = layout(nodes, edges)
    np.testing.assert_allclose(lengths(flat, edges), lengths(nodes, edges), rtol=1e-8)
    assert crossings(flat, edges) == 0


def test_angles_are_equal_where_there_is_room():
    edges = np.array([[0, 1], [1, 2], [2, 3], [0, 4], [0, 5], [3, 6], [3, 7], [3, 8], [8, 9]])
    flat = layout(np.eye(10), edges)
    for node, degree in [(0, 3), (1, 2), (2, 2), (3, 4), (8, 2)]:
        np.testing.assert_allclose(angles_at(node, flat, edges), 2 * np.pi / degree)


def test_edges_keep_their_cyclic_order_on_the_principal_plane():
    bearings = np.array([0.3, 4.0, 1.0, 5.5, 2.9, 1.2])
    plane = np.vstack([[0, 0], np.c_[2 * np.cos(bearings), np.sin(bearings)]])
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 2)))[0]
    flat = layout(plane @ rotation.T, np.c_[np.zeros(6, int), np.arange(1, 7)])
    drawn = np.arctan2(*(flat[1:] - flat[0]).T).argsort().argsort()[bearings.argsort()]
    assert set(np.diff(drawn) % 6) in ({1}, {5})


@pytest.mark.parametrize("n_nodes", [3, 12, 100])
def test_a_ring_is_a_circle(n_nodes):
    edges = np.c_[np.arange(n_nodes), np.roll(np.arange(n_nodes), 1)]
    flat = layout(np.eye(n_nodes), edges)
    np.testing.assert_allclose(lengths(flat, edges), 2**0.5, rtol=0.01)
    np.testing.assert_allclose(np.linalg.norm(flat, axis=1), 2**-0.5 / np.sin(np.pi / n_nodes), rtol=0.02)


def test_a_loop_with_branches_keeps_its_nodes_apart():
    edges = np.array(
        [*[(i, (i + 1) % 8) for i in range(8)], (0, 8), (8, 9), (9, 10), (9, 11), (9, 12), (4, 13)]
    )
    flat = layout(np.eye(14), edges)
    np.testing.assert_allclose(lengths(flat, edges), 2**0.5, rtol=0.01)
    assert crossings(flat, edges) == 0
    assert pdist(flat).min() > 0.7


def test_the_parts_of_a_forest_lie_apart():
    edges = np.array([[0, 1], [1, 2], [1, 3], [4, 5], [6, 7], [7, 8], [8, 6]])
    flat = layout(np.eye(10), edges)
    np.testing.assert_allclose(lengths(flat, edges), 2**0.5, rtol=0.01)
    for one, other in combinations([flat[:4], flat[4:6], flat[6:9], flat[9:]], 2):
        assert cdist(one, other).min() > 2**0.5


def test_coincident_nodes_and_graphs_without_edges():
    assert pdist(layout(np.ones((4, 3)), np.array([[0, 1], [1, 2], [1, 3]]))).min() > 0
    assert pdist(layout(np.eye(3), np.empty((0, 2), int))).min() > 0
    assert layout(np.ones((1, 3)), np.empty((0, 2), int)).tolist() == [[0, 0]]


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_layout_follows_units_dtype_and_device(scale, device):
    nodes, edges = random_tree(40, 0.6, 0.3, seed=1)
    scaled = torch.tensor(nodes * scale, dtype=torch.float32, device=device)
    flat = metro_layout(scaled, torch.tensor(edges, device=device))
    assert (flat.dtype, flat.device) == (torch.float32, device)
    np.testing.assert_allclose(flat.cpu().numpy() / scale, layout(nodes, edges), atol=1e-4)
