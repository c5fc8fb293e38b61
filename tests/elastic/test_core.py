"""The energy, the solver and the projection, against independent arithmetic."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from tests.elastic.truth import energy, host, sheet, with_gaps
from torchid.elastic.assignment import widen
from torchid.elastic.data import Rows, ScaledData
from torchid.elastic.energy import elastic_energy, make_springs, primitive_stars
from torchid.elastic.fitting import Problem
from torchid.elastic.locator import Locator
from torchid.elastic.maps import make_lattice
from torchid.elastic.projection import all_faces, interpolate
from torchid.elastic.solver import ElasticMatrix, anchors, best_nodes
from torchid.elastic.summary import principal_axes, summarize

EDGES = np.array([[0, 1], [1, 2], [1, 3], [1, 4], [4, 5]])
SPRINGS = make_springs(EDGES, primitive_stars(EDGES, 6), 0.01, 0.1)


@pytest.mark.parametrize("radius", [math.inf, 1.0])
def test_the_layer_and_the_fit_share_one_energy(device, radius):
    X, nodes = torch.tensor(sheet(), device=device), torch.tensor(sheet(6, seed=1), device=device)
    problem = Problem(Rows(widen(X), None, 4), SPRINGS, 6, radius)
    expected = energy(X, nodes, EDGES, radius=radius)
    assert float(elastic_energy(X, nodes, problem.springs, radius)) == pytest.approx(expected)
    assert float(problem.energy(nodes, problem.cloud.sums(nodes, radius))) == pytest.approx(expected)


@pytest.mark.parametrize(("topology", "shape"), [("rectangle", (5, 4)), ("torus", (15, 11)), ("sphere", 200)])
def test_the_banded_solver_equals_a_dense_one(device, topology, shape):
    lattice, rng = make_lattice(topology, shape), np.random.default_rng(0)
    matrix = lattice.springs(1.0).matrix(lattice.n_nodes)
    masses, right = rng.random(lattice.n_nodes), rng.normal(size=(lattice.n_nodes, 3))
    solve = ElasticMatrix.from_sparse(matrix, device).factorize(torch.tensor(masses, device=device))
    expected = np.linalg.solve(matrix.toarray() + np.diag(masses), right)
    np.testing.assert_allclose(host(solve(torch.tensor(right, device=device))), expected, atol=1e-9)


def test_with_gaps_each_feature_solves_its_own_system(device):
    X, nodes = with_gaps(sheet(40), 0.4), sheet(6, seed=1)
    owner, start = np.nansum((X[:, None] - nodes) ** 2, axis=2).argmin(1), torch.tensor(nodes, device=device)
    sums = Rows(widen(torch.tensor(X, device=device), missing=True), None, 4).sums(start)[:-1]
    anchor = anchors(6, 0, 1.0, device)
    found = best_nodes(ElasticMatrix.from_sparse(SPRINGS.matrix(6), device), sums, start, anchor, 10)
    for column, values in enumerate(X.T):
        seen = ~np.isnan(values)
        system = SPRINGS.matrix(6).toarray() + np.diag(np.bincount(owner[seen], minlength=6) / 40)
        expected = np.linalg.solve(system, np.bincount(owner[seen], values[seen], 6) / 40)
        np.testing.assert_allclose(host(found)[:, column], expected, atol=1e-8)


@pytest.mark.parametrize("missing", [False, True])
def test_an_em_step_never_reads_the_device(missing):
    lattice, width = make_lattice("rectangle", (15, 10)), 10 if missing else 6
    nodes, sums, rows = (
        torch.empty(*size, dtype=torch.float64, device="meta")
        for size in ((150, 4), (151, width), (500, width))
    )
    problem = Problem(Rows(rows, rows[:, :1], 4), lattice.springs(1.0), 150, radius=1.0)
    value = nodes.new_empty(())
    problem.em_step(nodes, sums, value, nodes.new_ones(()), torch.float64)
    assert nodes._version == sums._version == value._version == 1


def hull_distance(x, corners):
    """The distance to a convex hull over the observed features, by non-negative least squares."""
    offsets = (corners - x)[:, ~np.isnan(x)].T
    weights = nnls(np.vstack([offsets, np.ones(len(corners))]), np.r_[np.zeros(len(offsets)), 1])[0]
    return np.linalg.norm(offsets @ weights / weights.sum())


@pytest.mark.parametrize("n_corners", [2, 3, 4])
@pytest.mark.parametrize("gaps", [0.0, 0.2])
def test_projection_is_exact_on_a_tangled_mesh(device, n_corners, gaps):
    rng = np.random.default_rng(n_corners)
    vertices, X = (
        rng.normal(size=(11, 6)) * rng.uniform(0.2, 2, (11, 1)),
        with_gaps(rng.normal(size=(40, 6)), gaps),
    )
    vertices[1], vertices[2] = vertices[0], (vertices[3] + vertices[4]) / 2  # flat faces
    simplices = rng.permutation(list(combinations(range(11), n_corners)))[:15]
    pieces = [*simplices, *np.arange(11)[:, None]]
    expected = [min(hull_distance(x, vertices[piece]) for piece in pieces) for x in X]
    points, mesh, faces = (
        torch.tensor(X, device=device),
        torch.tensor(vertices, device=device),
        all_faces(simplices),
    )
    corners, weights, _ = Locator(mesh, faces)(points)
    found = np.sqrt(np.nansum((X - host(interpolate(mesh, corners, weights))) ** 2, axis=1))
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("n_features", [6, 450])
def test_principal_axes(device, n_features):
    X = sheet(500, n_features)
    cloud = ScaledData(torch.tensor(X, device=device))
    axes, spreads = principal_axes(cloud, 3)
    _, values, directions = np.linalg.svd(X - X.mean(0), full_matrices=False)
    np.testing.assert_allclose(host(spreads) * cloud.scale, values[:3] / math.sqrt(500), rtol=1e-6)
    np.testing.assert_allclose(np.abs(host(axes) @ directions[:3].T), np.eye(3), atol=1e-5)


def test_a_summary_keeps_the_moments_and_bounds_the_energy(device):
    cloud = ScaledData(torch.tensor(sheet(3000), device=device))
    cells = summarize(cloud, principal_axes(cloud, 3)[0], 300)
    assert cells.n_rows == 300
    torch.testing.assert_close(cells.weights[:, 0] @ cells.rows, cloud.rows.mean(0))
    nodes = cloud.encode(torch.tensor(sheet(6, seed=1)))
    coarse, exact = (Problem(rows, SPRINGS, 6).energy(nodes, rows.sums(nodes)) for rows in (cells, cloud))
    assert exact <= coarse < 1.02 * exact


def test_a_rare_remote_group_gets_cells_of_its_own(device):
    cloud = ScaledData(torch.tensor(np.r_[sheet(20_000), sheet(3, seed=1) / 100 + 20], device=device))
    cells = summarize(cloud, principal_axes(cloud, 3)[0], 100)
    remote = cloud.decode(cells.rows[:, :4])[:, 3] > 19
    assert float(cells.weights[remote].sum()) == pytest.approx(3 / 20_003)
