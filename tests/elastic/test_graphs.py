import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group, spearmanr
from sklearn.metrics import adjusted_rand_score

from tests.elastic.truth import degrees, energy, host, star_data, with_gaps
from torchid import PrincipalCircle, PrincipalCurve, PrincipalGraph, PrincipalTree
from torchid.datasets import branching_tree
from torchid.elastic.assignment import widen
from torchid.elastic.data import Rows
from torchid.elastic.energy import make_springs, primitive_stars
from torchid.elastic.graphs import NEW, BisectEdge, Rewrites, tree_grammar
from torchid.elastic.graphs.search import Search

LINE = np.linspace(0, 1, 100)[:, None] * [1.0, 2.0]
Y_NODES = np.array([[0, 0, 0], [1, 0, 0], [-0.5, 0.87, 0], [-0.5, -0.87, 0]])


def is_tree(graph):
    return len(graph.edges_) == len(graph.nodes_) - 1 and connected_components(graph.adjacency())[0] == 1


def loop_with_tail(seed=0, arc=2 * np.pi):
    rng = np.random.default_rng(seed)
    angle, along = rng.uniform(0, arc, 600), rng.uniform(1, 3, 200)
    return np.r_[np.c_[np.cos(angle), np.sin(angle)], np.c_[-along, 0 * along]] + 0.04 * rng.normal(
        size=(800, 2)
    )


@pytest.mark.parametrize("gaps", [0.0, 0.1])
def test_a_tree_finds_the_arms_and_the_time_along_them(device, gaps):
    X, arm, along = star_data(600)
    X = torch.tensor(with_gaps(X @ ortho_group.rvs(8, random_state=0)[:3], gaps), device=device)
    tree = PrincipalTree(16).fit(X)
    assert is_tree(tree)
    assert sorted(degrees(tree)) == [1] * 3 + [2] * 12 + [3]
    assert tree.energy_ == pytest.approx(energy(X, tree.nodes_, tree.edges_))
    assert adjusted_rand_score(host(tree.predict(X))[along > 0.25], arm[along > 0.25]) > 0.98
    assert spearmanr(host(tree.pseudotime(X, tree.forks_[0])), along)[0] > 0.97


def test_screening_equals_a_full_solve_for_every_candidate():
    X = torch.tensor(star_data(150, noise=0.1)[0])
    search = Search(Rows(widen(X), torch.full((150, 1), 1 / 150).double(), 3), tree_grammar(), 0.01, 0.1)
    edges = np.array([[0, 1], [1, 2], [2, 3], [2, 4], [4, 5], [4, 6], [6, 7]])
    stage = search.start(X[:8], edges, 0)
    for _ in range(10):  # the scores assume that the nodes are at rest
        stage = search.start(stage.nodes, edges, 0)
    candidates, changes = search.score(stage)
    X, owner, scale = X.numpy(), stage.owner.numpy(), float(search.weights[0])
    checked = []
    for c, change in enumerate(changes):
        nodes, adjacency = candidates.apply([c])
        owners = owner.copy()
        if candidates.growth[c] > 0:
            captured = ((X - nodes[-1]) ** 2).sum(1) < -stage.near.numpy()
            if not np.isin(owner[captured], candidates.sites[c]).all():
                continue  # other donors are scored only to first order
            owners[captured] = 8
        elif candidates.growth[c] < 0:
            gone, kept = candidates.sites[c, :2]
            owners[owners == gone] = kept
            owners -= owners > gone
        pairs = np.argwhere(np.triu(adjacency))
        matrix = (
            make_springs(pairs, primitive_stars(pairs, len(nodes)), 0.01, 0.1).matrix(len(nodes)).toarray()
        )
        member = np.eye(len(nodes))[owners]
        best = np.linalg.solve(matrix + np.diag(scale * member.sum(0)), scale * member.T @ X)
        exact = scale * ((X - best[owners]) ** 2).sum() + (best * (matrix @ best)).sum()
        assert stage.cost + change == pytest.approx(exact, rel=1e-5)
        checked.append(candidates.growth[c])
    assert min(checked.count(kind) for kind in (-1, 0, 1)) >= 7


def test_curves_and_circles_keep_their_shape(device):
    X = torch.tensor(star_data()[0], device=device)
    curve, circle = PrincipalCurve(15).fit(X), PrincipalCircle(15).fit(X)
    assert is_tree(curve)
    assert degrees(curve).max() == 2
    assert (degrees(circle) == 2).all()
    assert [len(path) for path in circle.branches_] == [16]
    assert circle.energy_ == pytest.approx(energy(X, circle.nodes_, circle.edges_))


@pytest.mark.parametrize("kind", [PrincipalCurve, PrincipalCircle])
def test_a_tangled_start_is_untangled(kind):
    X, angles = loop_with_tail()[:600], np.array([0, 1, 2, 7, 6, 5, 4, 3, 8, 9, 10, 11]) * np.pi / 6
    graph = kind(12, init_nodes=np.c_[np.cos(angles), np.sin(angles)]).fit(X)
    assert graph.adjacency(lengths=True).max() < 0.7


def test_the_energy_on_tree23_is_below_elpigraphs(data_dir):
    X = np.loadtxt(data_dir / "tree23.data")
    for n_nodes, theirs in ((12, 0.047254), (20, 0.021957), (30, 0.015088)):
        tree = PrincipalTree(n_nodes, branching_penalty=0).fit(X)
        assert energy(X, tree.nodes_, tree.edges_) < theirs


def test_a_users_grammar_and_starting_graph():
    def add_triangle(graph):
        beside = graph.outposts[graph.edges[:, 0]]
        return Rewrites(graph.edges, link=[(0, NEW), (1, NEW)], position=beside)

    X = star_data()[0]
    assert len(PrincipalGraph(7, grammar=[add_triangle]).fit(X).edges_) == 11
    edges = [[0, 1], [0, 2], [0, 3]]
    graph = PrincipalGraph(12, grammar=[BisectEdge()], init_nodes=Y_NODES, init_edges=edges).fit(X)
    assert sorted(degrees(graph)) == [1] * 3 + [2] * 8 + [3]


def test_fixed_nodes_come_first_and_stay(device):
    X, pins = star_data()[0], np.array([[0.0, 0, 0], [0, 0, 1], [2, 0, 0]])
    tree = PrincipalTree(12, init_nodes=pins, fixed_nodes=[2, 1], device=device).fit(X)
    for graph in (tree, tree.prune(X, min_share=0.2), tree.refit(X + 1)):
        np.testing.assert_allclose(graph.nodes_[:2], pins[[2, 1]], atol=1e-12)


@pytest.mark.parametrize("kind", [PrincipalTree, PrincipalCircle])
def test_trimming_ignores_noise(device, kind):
    rng = np.random.default_rng(0)
    clean = star_data(600, n_features=2)[0] if kind is PrincipalTree else loop_with_tail()[:600]
    noisy = np.r_[clean, rng.uniform(-2, 2, (300, 2))]
    plain, robust, best = (
        kind(20, trimming_radius=radius, device=device).fit(X)
        for X, radius in ((noisy, None), (noisy, "auto"), (clean, None))
    )
    assert np.sqrt(robust.score(clean) / best.score(clean)) < 1.5
    assert cdist(robust.nodes_, clean).min(1).max() < 0.1 < cdist(plain.nodes_, clean).min(1).max()
    assert robust.energy_ == pytest.approx(
        energy(noisy, robust.nodes_, robust.edges_, radius=robust.trimming_radius_)
    )
    assert (robust.predict(noisy)[600:] == -1).mean() > 0.6


def test_a_tiny_radius_is_reported_or_refused():
    X = star_data()[0]
    tree = PrincipalTree(10, trimming_radius=1e-4).fit(X)
    assert tree.trimmed_share_ > 0.98
    assert max(tree.history_["variance_explained"]) < 0.1
    with pytest.raises(ValueError, match="No point has an owner"):
        PrincipalCurve(2, trimming_radius=1e-4, init_nodes=Y_NODES[:2] + 9).fit(X)


def test_the_history_measures_each_step():
    X = star_data(200)[0]
    tree = PrincipalTree(10, branching_penalty=0).fit(X)
    last = {key: values[-1] for key, values in tree.history_.items()}
    assert tree.history_["n_nodes"] == list(range(2, 11))
    assert (last["barcode"], last["structural"]) == ("1||10", 10 + 9 + 3)
    assert last["construction"] >= 9
    assert last["energy"] == pytest.approx(tree.energy_, rel=0.01)
    assert last["variance_explained"] == pytest.approx(1 - tree.mse_ / X.var(0).sum(), rel=0.01)
    bending = energy(X, tree.nodes_, tree.edges_) - energy(X, tree.nodes_, tree.edges_, bend=0)
    assert last["geometric"] == pytest.approx(100 * bending, rel=0.1)


@pytest.mark.parametrize("n_forks", [1, 3, 5])
def test_the_automatic_size_resolves_every_fork(n_forks):
    X = branching_tree(1500, 10, n_forks, random_state=0)[0]
    tree = PrincipalTree("auto", branching_penalty=0).fit(X)
    assert len(tree.leaves_) == n_forks + 2
    assert len(tree.nodes_) < 40


def test_pseudotime_runs_on_past_the_leaves(device):
    curve = PrincipalCurve(8, device=device).fit(LINE)
    root = curve.leaves_[curve.nodes_[curve.leaves_, 0].argmin()]
    expected = (LINE[:, 0] - curve.nodes_[root, 0]) * np.sqrt(5)
    np.testing.assert_allclose(curve.pseudotime(LINE, root), expected, atol=1e-9)
    np.testing.assert_allclose(curve.graph_distances(LINE), np.abs(expected[:, None] - expected), atol=1e-9)


def test_distances_round_a_circle_take_the_shorter_way(device):
    X = torch.tensor(loop_with_tail()[:600], device=device)
    circle = PrincipalCircle(40).fit(X)
    between, turn = host(circle.graph_distances(X[:50], X)), np.angle(host(X) @ [1, 1j])
    arcs = np.abs((turn[:50, None] - turn + np.pi) % (2 * np.pi) - np.pi)
    np.testing.assert_allclose(between, arcs * circle.adjacency(lengths=True).sum() / (4 * np.pi), atol=0.08)
    torch.testing.assert_close(circle.graph_distances(circle.nodes_), circle.graph_distances())


def test_locate_transform_and_project_agree(device):
    X = torch.tensor(star_data(noise=0.1)[0], device=device)
    tree = PrincipalTree(12).fit(X[::2])
    edge, position = tree.locate(X[1::2])
    for nodes, found in (
        (tree.nodes_, tree.project(X[1::2])),
        (tree.metro_layout(), tree.transform(X[1::2])),
    ):
        first, second = nodes[tree.edges_[edge]].unbind(1)
        torch.testing.assert_close(first.lerp(second, position.clamp(0, 1)[:, None]), found)


def test_an_arm_without_points():
    X, arm, along = star_data()
    X, along = X[arm > 0], along[arm > 0]
    tree = PrincipalTree(4, init_nodes=Y_NODES, fixed_nodes=range(4)).fit(X)
    assert [len(path) for path in tree.branches_] == [2, 2, 2]
    assert tree.masses_[1] == 0
    np.testing.assert_allclose(tree.pseudotime(X, root=1), 1 + along, atol=0.15)
    assert len(tree.extend_leaves(X).nodes_) <= 6


def test_extended_leaves_reach_the_ends_and_can_be_refitted(device):
    curve = PrincipalCurve(8, device=device).fit(LINE)
    longer = curve.extend_leaves(LINE)
    assert (len(curve.nodes_), len(longer.nodes_)) == (8, 10)
    np.testing.assert_allclose(np.sort(longer.nodes_[longer.leaves_, 0]), [0, 1], atol=0.011)
    assert longer.energy_ == pytest.approx(energy(LINE, longer.nodes_, longer.edges_))
    assert longer.refit(LINE).energy_ < longer.energy_
    assert is_tree(PrincipalTree(12, init_nodes=longer.nodes_, init_edges=longer.edges_).fit(LINE))


def test_collapsing_the_link_between_two_forks(device):
    X = star_data(arms=4)[0]
    nodes = [[-0.1, -0.1, 0], [0.1, 0.1, 0], [-1, 0, 0], [0, -1, 0], [1, 0, 0], [0, 1, 0]]
    tree = PrincipalTree(6, init_nodes=nodes, fixed_nodes=[0, 1], device=device).fit(X)
    assert sorted(degrees(tree)) == [1, 1, 1, 1, 3, 3]
    with pytest.raises(ValueError, match="two fixed nodes"):
        tree.collapse(X)
    tree = PrincipalGraph(14, grammar=[BisectEdge()], init_nodes=nodes, device=device).fit(X)
    inner = [k for k, path in enumerate(tree.branches_) if np.isin(path[[0, -1]], tree.forks_).all()]
    for star in (tree.collapse(X), tree.collapse(X, branches=inner)):
        assert is_tree(star)
        assert (len(star.leaves_), degrees(star).max()) == (4, 4)


def test_the_penalty_and_pruning_tame_a_blob():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    tree = PrincipalTree(20, branching_penalty=0).fit(X)
    assert degrees(tree).max() > 3
    assert degrees(PrincipalTree(20, branching_penalty=0.02).fit(X)).max() <= 3
    assert len(PrincipalTree(20, branching_penalty=1.0).fit(X).forks_) == 0
    pruned = tree.prune(X, min_share=0.25)
    assert is_tree(pruned)
    assert len(pruned.leaves_) <= 3


def test_loops_close_only_round_a_hole_and_across_data(device):
    def n_loops(X):
        graph = PrincipalTree(30, branching_penalty=0, device=device).fit(X).close_loops(X)
        return len(graph.edges_) - len(graph.nodes_) + 1

    assert n_loops(loop_with_tail()) == 1
    assert n_loops(loop_with_tail(arc=1.75 * np.pi)) == 0
    assert n_loops(np.random.default_rng(0).random((1500, 2))) == 0


def test_bootstrap_supports_arms_and_not_a_twig(device):
    X = star_data()[0]
    tree = PrincipalTree(13, branching_penalty=0, device=device).fit(X)
    assert (tree.bootstrap(X, n_graphs=5).support == 1).all()
    twig = PrincipalTree(13, init_nodes=[[0.5, 0, 0.3], [0.5, 0, 0]], fixed_nodes=[0], device=device).fit(X)
    ensemble = twig.set_params(init_nodes=None, fixed_nodes=None).bootstrap(X, n_graphs=5)
    assert len(ensemble.graphs) == 5
    assert ensemble.support[[0 in path for path in twig.branches_]].tolist() == [0]


@pytest.mark.parametrize("n_features", [3, 20])
def test_bootstrap_does_not_support_the_arms_of_a_blob(n_features):
    X = np.random.default_rng(0).normal(size=(400, n_features))
    assert PrincipalTree(14, branching_penalty=0).fit(X).bootstrap(X, n_graphs=6).support.mean() < 0.25


def test_bootstrap_keeps_a_column_that_one_row_has():
    X = np.c_[star_data()[0], np.r_[1, np.full(299, np.nan)]]
    assert (PrincipalTree(10, branching_penalty=0).fit(X).bootstrap(X, n_graphs=6).support == 1).all()


def test_a_circle_makes_detours_to_every_cluster():
    X = np.eye(6).repeat(5, 0) + 0.01 * np.random.default_rng(0).normal(size=(30, 6))
    assert PrincipalCircle(30).fit(X).distance(X).max() < 0.15


def test_very_stiff_stars_are_harmonic():
    X = star_data()[0]
    tree = PrincipalTree(12, bend=9e8).fit(X)
    means = tree.adjacency() @ tree.nodes_ / degrees(tree)[:, None]
    assert np.abs(tree.nodes_ - means)[degrees(tree) > 1].max() < 1e-6 < tree.nodes_.std()
