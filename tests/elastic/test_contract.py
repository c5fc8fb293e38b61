"""What every elastic estimator promises: invariance, weights, streaming, ranks and clear errors."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy.stats import ortho_group
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import torchid
from tests.elastic.truth import energy, host, sheet, star_data, with_gaps
from torchid import (
    ElasticMap,
    PrincipalCircle,
    PrincipalCurve,
    PrincipalGraph,
    PrincipalPoints,
    PrincipalTree,
)
from torchid.elastic.graphs import RemoveLeaf, Rewrites

plain_tree = partial(PrincipalTree, branching_penalty=0)
MODELS = [ElasticMap((5, 4)), PrincipalPoints(6), plain_tree(9), plain_tree(7, trimming_radius="auto")]
each_model = pytest.mark.parametrize("model", MODELS, ids=repr)
# More rows than any of these summaries has cells.
DATA = sheet(1500, noise=0.1)
STAR = np.r_[star_data(1200)[0], [[-99, 0, 0]]]


def assert_same(found, expected, atol=1e-7):
    np.testing.assert_array_equal(host(found.edges_), host(expected.edges_))
    np.testing.assert_allclose(host(found.nodes_), host(expected.nodes_), atol=atol)
    assert found.energy_ == pytest.approx(expected.energy_)


@each_model
@settings(max_examples=2)
@given(seed=st.integers(0, 1000), exponent=st.sampled_from([-20, 0, 3, 20]))
def test_a_fit_turns_shifts_and_scales_with_shuffled_data(device, model, seed, exponent):
    rng, scale = np.random.default_rng(seed), 10.0**exponent
    turn, shift = ortho_group.rvs(4, random_state=rng), 100 * rng.normal(size=4)
    moved = clone(model).fit(torch.tensor((rng.permutation(DATA) @ turn + shift) * scale, device=device))
    plain = clone(model).fit(DATA)
    np.testing.assert_allclose((host(moved.nodes_) / scale - shift) @ turn.T, plain.nodes_, atol=1e-7)
    assert moved.energy_ / scale**2 == pytest.approx(plain.energy_)


@each_model
@pytest.mark.parametrize("gaps", [0.0, 0.1])
def test_a_weight_is_a_repeated_row(device, model, gaps):
    X, weights = with_gaps(DATA, gaps), np.random.default_rng(0).integers(4, size=len(DATA))
    model = clone(model).set_params(device=device)
    assert_same(clone(model).fit(X, sample_weight=list(weights)), model.fit(X.repeat(weights, 0)))


@each_model
def test_a_fit_repeats_exactly_and_touches_nothing(device, model):
    X = torch.tensor(DATA, device=device, dtype=torch.float32, requires_grad=True)
    before, state = X.detach().clone(), torch.get_rng_state()
    first = clone(model).fit(X)
    with torch.autocast(device.type):
        second = clone(model).fit(X)
    assert torch.equal(first.nodes_, second.nodes_)
    assert (first.project(X).dtype, first.project(X).device) == (torch.float32, device)
    assert torch.equal(X, before)
    assert torch.equal(torch.get_rng_state(), state)


@each_model
@pytest.mark.slow
def test_a_file_larger_than_the_budget_is_streamed(device, model, tmp_path):
    X = with_gaps(sheet(2000, 20), 0.05)
    np.save(tmp_path / "X.npy", X)
    mapped, model = np.load(tmp_path / "X.npy", mmap_mode="r"), clone(model).set_params(device=device)
    with torchid.memory_budget(X.nbytes // 4):
        streamed = clone(model).fit(mapped)
        projected = streamed.project(mapped[:100])
    assert_same(streamed, model.fit(X))
    np.testing.assert_allclose(projected, model.project(X[:100]), atol=1e-7)


def test_the_shape_that_is_found_depends_on_the_weighted_rows_alone(device):
    rng, X = np.random.default_rng(0), star_data(3300)[0]  # more rows than cells
    turn, weights = ortho_group.rvs(3, random_state=rng), rng.integers(4, size=len(X))
    expected = PrincipalGraph().fit(X, sample_weight=weights)
    rows = torch.tensor(1e-20 * (rng.permutation(X.repeat(weights, 0)) @ turn + 50), device=device)
    with torch.device("meta"), torch.autocast(device.type):
        moved = PrincipalGraph().fit(rows)
    np.testing.assert_array_equal(host(moved.edges_), expected.edges_)
    np.testing.assert_allclose((1e20 * host(moved.nodes_) - 50) @ turn.T, expected.nodes_, atol=1e-7)


def test_float32_screening_agrees_with_float64_or_steps_aside():
    X = sheet(40_000, 20, noise=0.05).astype(np.float32)
    emap = ElasticMap((12, 12), tol=1e-2).fit(X)
    np.testing.assert_allclose(emap.distance(X), emap.distance(X.astype(float)), atol=1e-4)
    far = X + np.float32(1e4) * (np.arange(len(X)) % 2)[:, None].astype(np.float32)
    points = PrincipalPoints(150, tol=1e-1).fit(far)
    assert points.mse_ == pytest.approx(-points.score(far), rel=1e-4)


def fit_shards(rank, group, models, X, weights):
    rows = [slice(0, 1100), slice(0, 0), slice(1100, None)][rank]
    fits = [model.fit(X[rows], sample_weight=weights[rows], process_group=group) for model in models]
    descent = ElasticMap((5, 4), solver="gradient", tol=1e-2).fit(X[rows], process_group=group)
    bad = X[rows].copy()
    bad[:1] = np.nan if rank == 2 else 0
    with pytest.raises(ValueError, match="only NaN in row 0"):
        PrincipalTree().fit(bad, process_group=group)
    graph = PrincipalGraph().fit(STAR[rows], start=STAR[rows, 0] > 0.9, process_group=group)
    return fits, descent.energy_, graph


def test_ranks_with_uneven_shards_equal_one_process(run_ranks):
    X, weights = DATA.copy(), np.random.default_rng(0).random(len(DATA))
    X[1200:, 3] = np.nan  # only one rank sees gaps
    expected = [clone(model).fit(X, sample_weight=weights) for model in MODELS]
    whole = PrincipalGraph().fit(STAR, start=STAR[:, 0] > 0.9)
    for fits, descent, graph in run_ranks(fit_shards, 3, MODELS, X, weights):
        assert_same(graph, whole)
        assert (graph.roots_, graph.outlier_radius_) == (whole.roots_, pytest.approx(whole.outlier_radius_))
        for found, model in zip(fits, expected, strict=True):
            assert_same(found, model)
        assert descent == pytest.approx(ElasticMap((5, 4)).fit(X).energy_, rel=0.05)


@pytest.mark.parametrize(
    "model", [ElasticMap(), PrincipalTree(), PrincipalCircle(), PrincipalCurve()], ids=repr
)
@pytest.mark.parametrize(
    "X",
    [
        DATA[:50, :1],
        DATA[:2],
        np.indices((6, 6)).reshape(2, -1).T,
        np.c_[DATA[:50], np.ones(50)],
        np.eye(5).repeat(9, 0),
    ],
    ids=["one column", "two rows", "lattice", "constant column", "copies"],
)
def test_degenerate_data(device, model, X):
    model = clone(model).set_params(device=device).fit(X)
    assert 0 <= -model.score(X) <= model.mse_ + 1e-12 < X.var(0).sum()
    assert np.isfinite(model.transform(X)).all()


@each_model
def test_a_huge_constant_column_changes_nothing(device, model):
    X, model = np.c_[DATA, np.full(len(DATA), 1.7e18)], clone(model).set_params(device=device)
    with_column, plain = clone(model).fit(X), model.fit(DATA)
    np.testing.assert_allclose(with_column.distance(X), plain.distance(DATA), atol=1e-7)


@pytest.mark.parametrize(
    "model", [ElasticMap(), PrincipalCircle(12, branching_penalty=0), plain_tree(9)], ids=repr
)
@pytest.mark.parametrize("far", [1e4, 1e30])
def test_far_out_rows_leave_a_trimmed_fit_alone(device, model, far):
    X, model = DATA[:400], clone(model).set_params(trimming_radius=1.0, device=device)
    corrupted = clone(model).fit(np.r_[X, far * np.eye(2, 4), far**0.5 * np.ones((1, 4))])
    assert corrupted.trimmed_share_ == pytest.approx(model.fit(X).trimmed_share_ + 3 / 403, abs=0.005)
    assert corrupted.score(X) == pytest.approx(model.score(X), rel=0.1)


def test_a_boundless_radius_trims_nothing():
    assert_same(plain_tree(5, trimming_radius=np.inf).fit(DATA), plain_tree(5).fit(DATA))
    assert plain_tree(5, trimming_radius=1e200).fit(DATA).predict(DATA).min() == 0


def test_distant_points_project_alike_in_either_precision(device):
    emap = ElasticMap(device=device).fit(DATA)
    far = np.tile(1e4 * DATA, (90, 1)).astype(np.float32)  # enough work to be done in float32
    np.testing.assert_allclose(emap.transform(far)[:1500], emap.transform(far[:1500].astype(float)), atol=0.1)
    np.testing.assert_allclose(emap.transform(1e200 * np.sign(DATA)), emap.transform(1e9 * np.sign(DATA)))


@pytest.mark.parametrize("model", [PrincipalPoints(6), plain_tree(12)], ids=repr)
def test_wide_data_with_gaps_fit_as_well_in_their_span(device, model, monkeypatch):
    rng, model = np.random.default_rng(0), clone(model).set_params(device=device)
    sets = with_gaps(star_data(540)[0] @ rng.normal(size=(3, 300)) + 0.05 * rng.normal(size=(540, 300)))
    sets = sets.reshape(6, 90, 300)
    sets[:, :40, :120] = np.nan
    quick = [model.fit(X).energy_ for X in sets]
    assert quick[-1] == pytest.approx(energy(sets[-1], model.nodes_, model.edges_))
    monkeypatch.setattr("torchid.elastic.summary._MIN_SPAN_FEATURES", 1000)
    # Either search may stop in a slightly worse local minimum, so they are compared on average.
    assert np.sum(quick) < 1.02 * sum(model.fit(X).energy_ for X in sets)


@each_model
def test_the_default_device_is_never_used(device, model):
    X = torch.tensor(with_gaps(sheet(60, 450)), device=device)
    expected = clone(model).fit(X).project(X)
    with torch.device("meta"):
        fitted = clone(model).fit(X)
        assert torch.equal(fitted.project(X), expected)
        if isinstance(fitted, PrincipalTree):
            edited = fitted.prune(X).collapse(X).close_loops(X).extend_leaves(X)
            assert edited.pseudotime(X).device == edited.bootstrap(X, n_graphs=1).support.device == device
        elif isinstance(fitted, ElasticMap):
            torch.testing.assert_close(fitted.inverse_transform(fitted.transform(X)), expected)


def test_a_score_takes_weights():
    weights, tree = np.arange(len(DATA)) % 3, plain_tree(5).fit(DATA)
    assert tree.score(DATA, sample_weight=weights) == pytest.approx(tree.score(DATA.repeat(weights, 0)))


def spoiled(row, column, value):
    X = DATA[:30].copy()
    X[row, column] = value
    return X


@each_model
@pytest.mark.parametrize(
    ("X", "message"),
    [
        (spoiled(3, 1, np.inf), "inf at row 3, column 1"),
        (spoiled(4, slice(None), np.nan), "only NaN in row 4"),
        (spoiled(slice(None), 2, np.nan), "no observed value in column 2"),
        (np.full((7, 2), 0.1), "7 sample.* 1 distinct row"),
        (np.zeros((0, 2)), "empty"),
        (DATA * 1e200, "overflow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data(model, X, message):
    with pytest.raises(ValueError, match=message):
        clone(model).fit(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ElasticMap((1, 5)), "at least"),
        (ElasticMap(topology="cube"), "3 size"),
        (ElasticMap(topology="klein"), "topology must be"),
        (ElasticMap(stiffness=0), "stiffness"),
        (ElasticMap(schedule=[0.1, 0.2]), "pairs"),
        (ElasticMap(init=DATA[:3]), "100 nodes"),
        (PrincipalPoints(40), "30 rows"),
        (PrincipalTree(1), "n_nodes"),
        (PrincipalCircle(2), "3 nodes of the starting graph"),
        (PrincipalTree(trimming_radius=-1), "trimming_radius"),
        (PrincipalTree(bend=np.nan), "bend"),
        (PrincipalTree(bend=1e20), "bend"),
        (ElasticMap(stiffness=1e300), "stiffness"),
        (PrincipalGraph(grammar=[lambda graph: graph.edges]), "must return Rewrites"),
        (PrincipalGraph(grammar=[lambda graph: Rewrites(graph.edges - 1)]), "0 to 1"),
        (PrincipalTree(fixed_nodes=[0]), "init_nodes"),
        (PrincipalTree(init_nodes=DATA[:3], init_edges=[[0, 1], [1, 2], [0, 2]]), "shape of a PrincipalTree"),
        (PrincipalGraph(init_nodes=DATA[:3], init_edges=[[0, 1]]), "connected"),
        (PrincipalGraph(init_nodes=DATA[:3], init_edges=[[0, 3]]), "0 to 2"),
        (PrincipalGraph(grammar=[RemoveLeaf()]), "no way to add"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(DATA[:30])


@pytest.mark.parametrize(
    "model",
    [ElasticMap((10**5, 10**5)), PrincipalTree(10**7), ElasticMap(solver="gradient", batch_size=10**12)],
    ids=repr,
)
def test_what_cannot_fit_is_refused(model):
    with pytest.raises(MemoryError, match="GB"):
        model.fit(DATA)


def test_an_unfinished_fit_says_so():
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        emap = ElasticMap(max_iter=1).fit(DATA)
    assert (emap.converged_, emap.n_iter_) == (False, 1)


@pytest.mark.parametrize("far", [1e9, 1e15, 1e36])
def test_a_fill_value_does_not_draw_trimmed_centres(far, device):
    X = np.random.default_rng(0).normal(size=(1000, 5))
    clean, found = (
        torchid.PrincipalPoints(trimming_radius="auto", device=device).fit(rows)
        for rows in (X, np.r_[X, X[:1] * far])
    )
    assert found.labels_[-1] == -1
    assert found.score(X) == pytest.approx(clean.score(X), rel=0.03)
