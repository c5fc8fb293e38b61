"""Graphs that find their own shape, against simulations whose shape and order are known."""

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.datasets import load_diabetes, load_digits, load_wine, make_swiss_roll

import torchid
from benchmarks.trajectory_shapes import simulate
from tests.elastic.truth import energy, host, star_data, with_gaps
from torchid import (
    ElasticMap,
    PrincipalCircle,
    PrincipalCurve,
    PrincipalGraph,
    PrincipalPoints,
    PrincipalTree,
)

LINE = simulate("line", 400, 10, 0.05)
RING = simulate("ring", 300, 3, 0.04)
PARALLEL = simulate("parallel lines", 400, 5, 0.03)


def order(graph, sample):
    """Spearman's correlation with the true order, from the node nearest the earliest row."""
    known = np.isfinite(sample.time)
    root = graph.nearest_node(sample.X[[np.nanargmin(sample.time)]])
    return spearmanr(graph.pseudotime(sample.X[known], root), sample.time[known])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "n_points", "n_features", "noise"),
    [
        ("line", 500, 10, 0.0375),
        ("line", 500, 10, 0.075),
        ("helix", 500, 3, 0.05),
        ("hairpin", 500, 10, 0.05),
        ("waves", 300, 200, 0.1),
        ("spiral", 800, 2, 0.04),
        ("Y", 200, 50, 0.05),
        ("tree of 5", 700, 10, 0.05),
        ("lasso", 500, 3, 0.04),
        ("Y and line", 500, 10, 0.04),
    ],
)
def test_the_shape_the_ends_and_the_order_are_right(family, n_points, n_features, noise):
    sample = simulate(family, n_points, n_features, noise)
    graph = PrincipalGraph().fit(sample.X)
    assert (graph.shape_, len(graph.leaves_)) == (sample.shape, sample.n_ends)
    assert order(graph, sample) > 0.97
    assert len(graph.support_) == len(graph.branches_)
    assert graph.support_.min() > 0.5
    assert graph.energy_ == pytest.approx(energy(sample.X, graph.nodes_, graph.edges_))


@pytest.mark.slow
@settings(max_examples=3)
@given(seed=st.integers(0, 1000), n_arms=st.integers(3, 5))
def test_a_star_keeps_its_arms_without_a_tenth_of_its_rows(seed, n_arms):
    X = star_data(100 * n_arms, n_arms, 6, seed=seed)[0]
    assert (
        len(PrincipalTree().fit(X).leaves_) == len(PrincipalTree().fit(X[len(X) // 10 :]).leaves_) == n_arms
    )


@pytest.mark.parametrize("family", ["helix", "spiral"])
def test_a_curve_follows_the_turns(family):
    sample = simulate(family, 800, 3, 0.04)
    assert order(PrincipalCurve().fit(sample.X), sample) > 0.99
    assert order(PrincipalCurve(branching_penalty=0).fit(sample.X), sample) < 0.95


@pytest.mark.parametrize("n_features", [2, 10])
def test_a_blob_is_no_trajectory(n_features):
    X = np.random.default_rng(0).normal(size=(500, n_features))
    tree = PrincipalTree().fit(X)
    assert (tree.shape_, len(tree.forks_), tree.support_.tolist()) == ("none", 0, [0])
    assert "no trajectory" in tree.notes_[0]
    assert np.isfinite(tree.pseudotime(X)).all()


@pytest.mark.parametrize("load", [load_digits, load_diabetes])
def test_a_graph_that_leaves_much_of_a_table_unexplained_is_no_trajectory(load):
    X = load().data
    for rows in (X, X[np.random.default_rng(0).random(len(X)) > 0.1]):
        assert PrincipalGraph().fit(rows).shape_ == "none"


@pytest.mark.slow
def test_a_rolled_sheet_has_no_loop():
    shapes = {PrincipalGraph().fit(make_swiss_roll(2000, random_state=seed)[0]).shape_ for seed in range(3)}
    assert shapes <= {"none", "line"}


def test_clusters_in_no_order_are_no_trajectory():
    X = np.eye(8, 20).repeat(50, 0) + 0.05 * np.random.default_rng(0).normal(size=(400, 20))
    assert PrincipalGraph().fit(X).shape_ == "none"


def test_stages_form_one_trajectory_with_marked_bridges():
    sample = simulate("forking stages", 500, 10, 0.05)
    graph = PrincipalGraph().fit(sample.X)
    assert (graph.shape_, len(graph.leaves_)) == ("tree", 3)
    assert "crosses 6 gap" in graph.notes_[0]
    from_rows = cdist(graph.nodes_[graph.edges_].mean(1), sample.X).min(1)
    assert graph.bridges_[from_rows > 0.25].all()
    assert graph.bridges_.mean() < 0.8
    assert not PrincipalGraph().fit(LINE.X).bridges_.any()


def test_separate_lineages_are_pieces_or_are_bridged_with_a_note(device):
    X, other = torch.tensor(PARALLEL.X, device=device), np.isnan(PARALLEL.time)
    forest, tree = PrincipalGraph().fit(X), PrincipalTree().fit(X)
    assert (forest.shape_, forest.n_pieces_, len(forest.leaves_), len(forest.roots_)) == ("forest", 2, 4, 2)
    piece = host(forest.pieces_[forest.nearest_node(X)])
    assert len({*zip(piece, other, strict=True)}) == 2
    assert forest.pseudotime(X).isfinite().all()
    root = forest.roots_[piece[~other][0]]
    np.testing.assert_array_equal(host(forest.pseudotime(X, root).isinf()), other)
    assert forest.transform(X).isfinite().all()
    assert (tree.n_pieces_, bool(tree.bridges_.any())) == (1, True)
    assert "2 separate pieces" in tree.notes_[0]


@pytest.mark.parametrize("kind", [PrincipalGraph, PrincipalCircle])
def test_time_goes_once_round_a_cycle(device, kind):
    X = torch.tensor(RING.X, device=device)
    graph = kind().fit(X)
    phase = host(graph.phase(X, root=3))
    assert graph.shape_ == "cycle"
    assert max(abs(np.exp(1j * (phase + sign * 2 * np.pi * RING.time)).mean()) for sign in (1, -1)) > 0.99
    length = graph.adjacency(lengths=True).sum() / 2
    np.testing.assert_allclose(host(graph.pseudotime(X, 3)), phase * length / (2 * np.pi))
    assert np.cos(host(graph.phase(graph.nodes_[3:4], root=3))) == pytest.approx(1)


def test_a_tree_says_that_it_cut_a_ring():
    tree = PrincipalTree().fit(RING.X)
    assert (tree.shape_, "1 loop" in tree.notes_[0]) == ("line", True)
    with pytest.raises(ValueError, match="needs a loop"):
        tree.phase(RING.X)


def test_a_tail_has_the_phase_of_its_fork():
    sample = simulate("lasso", 400, 2, 0.02)
    graph = PrincipalGraph().fit(sample.X)
    phase = graph.phase(sample.X)
    assert (phase[sample.time < 0.7] == 0).all()
    assert np.histogram(phase, 8, (0, 2 * np.pi))[0].min() > 15


def test_time_runs_from_the_nearer_of_two_starts(device):
    X, arm, along = star_data(400)
    tree = PrincipalTree(device=device).fit(X, start=(arm < 2) & (along > 0.9))
    assert len(tree.roots_) == 2
    np.testing.assert_allclose(
        tree.pseudotime(X), np.min([tree.pseudotime(X, root) for root in tree.roots_], 0)
    )
    assert spearmanr(tree.pseudotime(X), np.where(arm < 2, 1 - along, 1 + along))[0] > 0.98
    longer = tree.extend_leaves(X)
    assert np.isin(longer.roots_, longer.leaves_).all()


def test_a_known_end_gets_a_leaf_only_if_it_lacks_one(device):
    side = np.linalg.svd(LINE.X - LINE.X.mean(0), full_matrices=False)[2][-1]
    X, rare = np.r_[LINE.X, LINE.X[np.abs(LINE.time - 0.5).argsort()[:3]] + 0.4 * side], [400, 401, 402]
    last = np.r_[LINE.time > 0.95, [False] * 3]
    assert len(PrincipalTree().fit(X, ends=last).leaves_) == 2
    tree = PrincipalTree(20, device=device).fit(X, ends=[last, rare])
    assert (len(tree.leaves_), len(tree.nodes_)) == (3, 20)
    assert np.isin(tree.nearest_node(X[rare]), tree.leaves_).all()
    assert "were given" in tree.notes_[0]


@pytest.mark.parametrize(
    ("model", "known", "message"),
    [
        (PrincipalTree(), {"start": np.zeros(400, bool)}, "at least one row"),
        (PrincipalTree(), {"start": np.ones(3, bool)}, r"shape \(400,\)"),
        (PrincipalTree(), {"ends": [400]}, "0 to 399"),
        (PrincipalCurve(), {"ends": [0]}, "finds its own shape"),
        (PrincipalTree(branching_penalty="none"), {}, "branching_penalty"),
        (PrincipalTree(period=[1.0, 2.0]), {}, "each of the 10 features"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_known_rows_and_settings(model, known, message):
    with pytest.raises(ValueError, match=message):
        model.fit(LINE.X, **known)


def test_periodic_features_wrap(device, tmp_path):
    rng = np.random.default_rng(0)
    time, period = rng.random(300), [360, np.inf]
    X = np.c_[(300 + 200 * time + rng.normal(0, 4, 300)) % 360, 100 * time + rng.normal(0, 4, 300)]
    graph = PrincipalGraph(period=period, device=device).fit(X)
    assert (graph.shape_, PrincipalGraph().fit(X).shape_) == ("line", "forest")
    assert abs(spearmanr(graph.pseudotime(X), time)[0]) > 0.99
    np.testing.assert_allclose(graph.pseudotime(X + np.array([720, 0])), graph.pseudotime(X), atol=1e-6)
    for guess in (graph.project(X), graph.refit(X).impute(X * [np.nan, 1])):
        assert np.median(np.abs((guess[:, 0] - X[:, 0] + 180) % 360 - 180)) < 8
    torchid.save(graph, tmp_path / "graph")
    np.testing.assert_array_equal(torchid.load(tmp_path / "graph").pseudotime(X), graph.pseudotime(X))
    assert PrincipalGraph(period=1.0).fit(time[:, None]).shape_ == "cycle"


@pytest.mark.parametrize(
    "model", [PrincipalGraph(), PrincipalTree(12, branching_penalty=0), PrincipalPoints(6)], ids=repr
)
def test_far_rows_are_left_out_and_named(device, model):
    X = LINE.X.copy()
    X[[5, 50, 300], [0, 3, 3]] = 9999
    X[100:104] += 30
    clean = np.delete(X, far := [5, 50, 100, 101, 102, 103, 300], 0)
    expected = model.fit(clean).nodes_
    model.fit(torch.tensor(X, device=device))
    assert model.far_rows_.tolist() == far == np.flatnonzero(host(model.predict(X)) < 0).tolist()
    np.testing.assert_allclose(host(model.nodes_), expected, atol=1e-7)
    assert model.trimmed_share_ == pytest.approx(7 / 400)
    assert "7 far row" in model.notes_[-1]


def test_far_rows_can_be_kept():
    X = np.r_[LINE.X, LINE.X[:4] + 30]
    tree = PrincipalTree(8, branching_penalty=0, drop_far_rows=False).fit(X)
    assert (len(tree.far_rows_), tree.notes_) == (0, [])
    assert tree.distance(X[-4:]).max() < 50


def test_a_small_cluster_beside_a_lineage_is_no_branch():
    side = np.linalg.svd(LINE.X - LINE.X.mean(0), full_matrices=False)[2][-1]
    X = np.r_[LINE.X, LINE.X[LINE.time.argsort()[195:205]] + 2.5 * side]
    graph = PrincipalGraph().fit(X)
    assert (graph.shape_, graph.far_rows_.tolist()) == ("line", list(range(400, 410)))


def test_symmetric_rows_are_distinct():
    X = np.eye(24).repeat(np.r_[100, 80, 60, 40, [10] * 20], 0)
    assert len(np.unique(PrincipalPoints(24).fit(X).labels_)) == 24
    assert PrincipalTree(branching_penalty=0).fit(X).energy_ < 0.26


@pytest.mark.parametrize("model", [ElasticMap(), PrincipalGraph(), PrincipalPoints()], ids=repr)
def test_imputing_beats_the_mean_whatever_the_units(device, model):
    X = load_wine().data
    seen = with_gaps(X)
    gaps, filled = np.isnan(seen), model.set_params(device=device).fit(seen).impute(seen)
    errors = [(guess - X) * gaps for guess in (filled, np.nanmean(seen, 0))]
    for units in (1, X.std(0)):
        assert np.linalg.norm(errors[0] / units) < 0.95 * np.linalg.norm(errors[1] / units)
    np.testing.assert_array_equal(filled[~gaps], X[~gaps])


def test_sparse_rows_are_streamed():
    X = np.where((waves := simulate("waves", 400, 100, 0.02)).X > 0.1, waves.X, 0)
    with torchid.memory_budget(X.nbytes):
        graph = PrincipalGraph().fit(scipy.sparse.csr_array(X))
        times = graph.pseudotime(scipy.sparse.csr_array(X))
    np.testing.assert_allclose(times, PrincipalGraph().fit(X).pseudotime(X), atol=1e-6)


def test_a_heavy_row_hides_no_branch():
    X = star_data()[0]
    assert len(PrincipalTree().fit(X, sample_weight=np.r_[3000, np.ones(299)]).leaves_) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["guo", "worm", "nestorowa"])
def test_the_ends_of_public_single_cell_data(data_dir, name):
    with np.load(data_dir / "trajectories.npz") as sets:
        tree = PrincipalTree().fit(sets[f"{name}/X"])
        assert abs(len(tree.leaves_) - sets[f"{name}/leaves"]) <= 1
