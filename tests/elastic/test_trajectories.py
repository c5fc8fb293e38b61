"""Roots, lineages, fates and trends, against the truth of simulations."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from scipy.stats import binom, kstest

import torchid
from tests.elastic.truth import host, with_gaps
from torchid import PrincipalCircle, PrincipalGraph, PrincipalTree
from torchid.elastic.trajectories.lineages import edge_fates, lineage_paths, path_edges


def forked(n=900, seed=0, noise=0.04, share=0.5):
    """A trunk for times 0 to 1, then two branches until time 2."""
    rng = np.random.default_rng(seed)
    time, up = 2 * rng.random(n), rng.random(n) < share
    X = noise * rng.normal(size=(n, 6))
    X[:, 0] += np.minimum(time, 1) + 0.6 * (time - 1).clip(0)
    X[:, 1] += 0.8 * (time - 1).clip(0) * np.where(up, 1, -1)
    return X, time, up


@pytest.fixture(scope="module")
def fork():
    X, time, up = forked(share=0.7)
    tree = PrincipalTree().fit(X)
    return (
        tree,
        X,
        time,
        up,
        tree.roots(X, time < 0.3),
        np.where(time < 1, "stem", np.where(up, "up", "down")),
    )


def test_lineages_run_from_the_root_to_each_leaf_and_take_their_classes_names(fork):
    tree, X, _, _, root, labels = fork
    lineages = tree.lineages(root, X, labels)
    assert sorted(lineages) == ["down", "up"]
    assert tree.nodes_[lineages["up"][-1], 1] > 0.6 > -0.6 > tree.nodes_[lineages["down"][-1], 1]
    for path in lineages.values():
        assert path[0] == root.item()
        assert tree.adjacency()[path[:-1], path[1:]].all()
    assert list(tree.lineages(root)) == [f"{path[0]} to {path[-1]}" for path in lineages.values()]
    assert len(tree.lineages(root, X, ["same"] * len(X))) == 2


def test_a_class_starts_at_its_ends_or_else_in_its_middle(fork):
    tree, X, time, up, root, _ = fork
    assert tree.nodes_[root.item(), 0] < 0.15
    late = tree.roots(X, time > 1.6)
    assert sorted([*late, root.item()]) == sorted(tree.leaves_)
    # Two roots that converge: time is the distance from the nearer.
    assert np.corrcoef(tree.pseudotime(X, late), time)[0, 1] < -0.99
    fates = tree.fate_probabilities(X, late)[:, tree.nodes_[late, 1].argmax()]
    assert np.abs(fates - up)[time > 1.3].max() < 0.01
    assert tree.nodes_[tree.roots(X, np.abs(time - 0.5) < 0.15).item(), 0] == pytest.approx(0.5, abs=0.12)
    strays = (time < 0.3) | (np.arange(len(X)) == time.argmax())
    assert tree.roots(X, np.flatnonzero(strays)).tolist() == root.tolist()


def test_fates_are_calibrated_and_independent_of_the_other_rows(fork, device):
    tree, X, _, _, root, labels = fork
    new, time, up = forked(4000, seed=1, share=0.7)
    fates = tree.fate_probabilities(torch.tensor(new, device=device), root)
    assert fates.device == device
    stated = host(fates)[:, list(tree.lineages(root, X, labels)).index("up")]
    np.testing.assert_allclose(host(fates).sum(1), 1)
    assert stated[time < 0.7] == pytest.approx(0.7, abs=0.05)
    assert np.abs(stated - up)[time > 1.3].max() < 0.01
    for low, high in [(0.02, 0.5), (0.5, 0.8), (0.8, 0.98)]:
        rows = (stated > low) & (stated < high)
        assert up[rows].mean() == pytest.approx(stated[rows].mean(), abs=0.05 + 1 / rows.sum() ** 0.5)
    np.testing.assert_allclose(tree.fate_probabilities(new[:1], root), host(fates)[:1])
    np.testing.assert_allclose(tree.fate_probabilities(with_gaps(new[:50]), root).sum(1), 1)


@settings(max_examples=25)
@given(st.integers(3, 25), st.integers(0, 3), st.integers(0, 10**6))
def test_on_any_graph_fates_sum_to_one_and_are_sure_at_the_leaves(n_nodes, n_loops, seed):
    rng = np.random.default_rng(seed)
    edges = [(rng.integers(i), i) for i in range(1, n_nodes)]
    edges = np.unique(np.sort(edges + [rng.choice(n_nodes, 2, False) for _ in range(n_loops)]), axis=0)
    graph = scipy.sparse.csr_array((1 + rng.random(len(edges)), tuple(edges.T)), (n_nodes, n_nodes))
    graph = graph + graph.T
    times = scipy.sparse.csgraph.dijkstra(graph, indices=0)
    paths = lineage_paths(graph, np.array([0]), times)
    leaves = [node for node in range(1, n_nodes) if (edges == node).sum() == 1]
    assert [path[-1] for path in paths] == (leaves or [times.argmax()])
    for path in paths:
        assert graph[path[:-1], path[1:]].sum() == pytest.approx(times[path[-1]])
    routes = path_edges(paths, edges)
    fates = edge_fates(routes, edges, 0.1 + rng.random(len(edges)))
    np.testing.assert_allclose(fates.sum(1), 1)
    np.testing.assert_allclose(fates[[route[-1] for route in routes]], np.eye(len(paths)))


def test_a_cycle_is_one_lineage_that_goes_once_round():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 500)
    X = np.c_[np.cos(angle), np.sin(angle)] + 0.03 * rng.normal(size=(500, 2))
    circle = PrincipalCircle(16).fit(X)
    for root in (0, 7):
        (path,) = circle.lineages(root).values()
        assert sorted(path) == list(range(16))
        assert (np.diff(circle.pseudotime(circle.nodes_[path[1:]], root)) > 0).all()
    table = circle.trends(X, np.sin(2 * angle), 0).table
    assert (table.effect[0], table.branch_p_value[0]) == (pytest.approx(2, abs=0.1), 1)


def test_a_piece_without_a_root_has_no_fate_and_no_say_in_the_trends():
    rng = np.random.default_rng(0)
    time, piece = rng.random(600), np.arange(600) % 2
    X = np.c_[time, piece, 0 * time] + 0.01 * rng.normal(size=(600, 3))
    forest = PrincipalGraph().fit(X)
    assert len(forest.lineages()) == 2
    root = forest.roots(X, (time < 0.1) & (piece == 0))
    np.testing.assert_array_equal(forest.fate_probabilities(X, root)[:, 0], 1 - piece)
    assert forest.trends(X, np.c_[time * piece, time], root).top() == [1]


def test_trends_recover_the_true_curves_and_tell_time_from_branch(fork, device):
    tree, X, time, up, root, labels = fork
    rng = np.random.default_rng(0)
    means = np.c_[0 * time, np.sin(3 * time), 2 * (time - 1).clip(0) * up]
    values = np.c_[means + 0.3 * rng.normal(size=means.shape), np.full(len(X), 0.1)]
    given = (torch.tensor(x, device=device) for x in (X, values))
    trends = tree.trends(*given, root, labels, names=["noise", "wave", "switch", "constant"])
    table = trends.table
    assert (table.q_value < 0.01).tolist() == [False, True, True, False]
    assert (table.branch_q_value < 0.01).tolist() == [False, False, True, False]
    np.testing.assert_allclose(table.effect, [0, 2, 2, 0], atol=0.2)
    np.testing.assert_allclose(table.branch_effect[["switch", "constant"]], [2, 0], atol=0.25)
    assert table.explained["wave"] == pytest.approx(means[:, 1].var() / values[:, 1].var(), abs=0.03)
    assert table.lineage["switch"] == "up"
    clock = trends.time + np.mean(time - tree.pseudotime(X, root))
    for curve in trends.curves[..., 1]:
        assert np.sqrt(np.nanmean((curve - np.sin(3 * clock)) ** 2)) < 0.08
    assert trends.along("down").q_value["switch"] > 0.01 > trends.along("up").q_value["switch"]
    assert trends.along("up").change["switch"] == pytest.approx(2, abs=0.2)


def test_sparse_dense_and_rescaled_values_agree_and_are_saved(fork, tmp_path):
    tree, X, time, _, root, _ = fork
    values = np.random.default_rng(0).poisson(np.exp(np.outer(time - 1, np.linspace(0, 1, 30)) - 2))
    dense = tree.trends(X, pd.DataFrame(values).add_prefix("g"), root)
    torchid.save(dense, tmp_path / "trends")
    pd.testing.assert_frame_equal(torchid.load(tmp_path / "trends").table, dense.table)
    with torchid.memory_budget(2**17):
        sparse = tree.trends(X, scipy.sparse.coo_matrix(values), root)
    moved = tree.trends(X, 1e-20 * (values + 1000), root)
    for other, curves in [(sparse, sparse.curves), (moved, 1e20 * moved.curves - 1000)]:
        np.testing.assert_allclose(curves, dense.curves, atol=1e-6)
        np.testing.assert_allclose(np.log(other.p_values), np.log(dense.p_values), rtol=1e-5, atol=1e-6)


def test_p_values_of_unrelated_features_are_close_to_uniform(fork):
    tree, X, *_, root, _ = fork
    trends = tree.trends(X, np.random.default_rng(0).normal(size=(len(X), 2000)), root)
    for p_values in (trends.p_values, trends.branch_p_values, *trends.lineage_p_values):
        assert kstest(p_values, "uniform", alternative="greater").pvalue > 0.001
        assert np.mean(p_values < 0.05) > 0.025


def test_sparse_features_have_valid_tails(fork):
    """Their variance rises with time, equally on both branches."""
    tree, X, time, _, root, _ = fork
    rng = np.random.default_rng(0)
    rates = np.geomspace(0.002, 0.05, 6000)
    for values, name in [
        (rates + 0 * time[:, None], "p_values"),
        (rates * time[:, None] ** 3, "branch_p_values"),
    ]:
        p_values = getattr(tree.trends(X, scipy.sparse.csr_array(rng.poisson(values)), root), name)
        for level in (1e-2, 1e-3, 1e-4):
            assert (p_values < level).sum() <= binom.ppf(0.999, len(rates), level)


@pytest.mark.parametrize("n_features", [40, 300])
@pytest.mark.parametrize("signal", [0.0, 4.0])
def test_features_that_the_graph_was_fitted_to_are_no_false_discoveries(n_features, signal):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, n_features))
    X[:, :10] += signal * rng.random((500, 1))
    # The plain search follows the noise as far as it can.
    trends = PrincipalTree(15, branching_penalty=0.0).fit(X).trends(X)
    found = np.array(trends.top(), dtype=int)
    assert (found < 10).sum() == 10 * (signal > 0)
    assert (found >= 10).sum() <= 2 * (signal > 0)
    assert trends.table.branch_q_value.min() > 0.05


def test_bad_input_is_named(fork):
    tree, X, time, _, root, labels = fork
    for call, message in [
        (lambda: tree.roots(X, time < 0), "at least one"),
        (lambda: tree.lineages(999), "root must lie in"),
        (lambda: tree.lineages(root, labels=labels), "X, which was not given"),
        (lambda: tree.trends(X, X[1:], root), r"shape \(900, features\)"),
        (lambda: tree.trends(X, X, root, names=["a"]), "each of the 6 columns"),
        (lambda: tree.trends(X, X * np.inf, root), "inf"),
        (lambda: tree.trends(X, scipy.sparse.csr_array(X * np.nan), root), "finite"),
        (lambda: tree.trends(X[:1], root=root), "same pseudotime"),
        (lambda: tree.trends(X, X, root).along("left"), "lineage must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
