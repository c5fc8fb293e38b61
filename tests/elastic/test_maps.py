import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy.ndimage import map_coordinates
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_wine, make_blobs, make_s_curve, make_swiss_roll
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from tests.elastic.truth import energy, host, sheet, star_data, with_gaps
from torchid import ElasticMap, PrincipalPoints, load, metrics, save
from torchid.elastic.maps import colorings, custom_lattice, make_lattice

SHAPES = {
    "line": 12,
    "ring": 12,
    "rectangle": (6, 5),
    "hexagonal": (6, 5),
    "cylinder": (4, 8),
    "torus": (5, 8),
    "sphere": 40,
    "cube": (4, 3, 3),
}


@pytest.mark.parametrize("topology", SHAPES)
def test_every_topology_fits_and_inverts(device, topology):
    X = torch.tensor(sheet(1500), device=device)
    emap = ElasticMap(SHAPES[topology], topology=topology).fit(X)
    stretch, rib = emap.schedule_[-1]
    stars = [star[star >= 0] for star in emap.lattice_.stars]
    assert emap.energy_ == pytest.approx(energy(X, emap.nodes_, emap.edges_, stretch, 4 * rib, stars=stars))
    assert emap.converged_
    assert emap.nodes_.device == device
    torch.testing.assert_close(emap.inverse_transform(emap.transform(X)), emap.project(X))
    torch.testing.assert_close(emap.inverse_transform(emap.coordinates_), emap.nodes_)


@pytest.mark.parametrize(
    ("topology", "euler"), [("line", 1), ("hexagonal", 1), ("rectangle", 1), ("cube", 1), ("sphere", 2)]
)
def test_meshes_have_the_right_euler_characteristic(topology, euler):
    lattice = make_lattice(topology, SHAPES[topology], border=1)
    assert (
        len(lattice.chart) + sum((-1) ** (k + 1) * len(face) for k, face in enumerate(lattice.faces)) == euler
    )


@pytest.mark.parametrize("border", [0, 1, 2])
@pytest.mark.parametrize("topology", ["line", "rectangle", "hexagonal", "cube"])
def test_a_flat_lattice_has_unit_edges_no_bend_and_a_flat_border(topology, border):
    lattice = make_lattice(topology, SHAPES[topology], border)
    place = lattice.coordinates
    np.testing.assert_allclose(np.linalg.norm(np.subtract(*place[lattice.edges.T]), axis=1), 1)
    np.testing.assert_allclose(place[lattice.stars[:, 0]], place[lattice.stars[:, 1:]].mean(1), atol=1e-12)
    np.testing.assert_allclose(lattice.vertices(torch.tensor(place)), lattice.chart, atol=1e-12)
    if topology == "hexagonal":
        np.testing.assert_allclose(np.linalg.norm(np.subtract(*lattice.chart[lattice.faces[0].T]), axis=1), 1)


@pytest.mark.parametrize("topology", SHAPES)
def test_a_coarse_map_resamples_to_the_fine_one(device, topology):
    fine = make_lattice(
        topology, {"line": 300, "ring": 300, "sphere": 300, "cube": (40, 4, 4)}.get(topology, (40, 32))
    )
    axes = torch.tensor([1, 0.9, 0.3], dtype=torch.float64, device=device).diag()
    coarse = fine.halved()
    torch.testing.assert_close(coarse.resample(coarse.start(axes), fine), fine.start(axes), atol=0.1, rtol=0)


def test_coordinates_run_on_across_the_seam(device):
    angles = torch.linspace(0, 2 * torch.pi, 721, dtype=torch.float64, device=device)[:-1]
    X = torch.stack([angles.cos(), 0.9 * angles.sin()], 1)
    emap = ElasticMap(24, topology="ring").fit(X)
    U = emap.transform(X)
    steps = (U.roll(-1, 0) - U + 12) % 24 - 12
    assert float(steps.abs().max()) < 0.1
    assert float(steps.sum().abs()) == pytest.approx(24)
    torch.testing.assert_close(emap.inverse_transform(U - 48), emap.project(X))


def test_the_centre_of_a_sphere_is_no_place_on_it():
    with pytest.raises(ValueError, match="row of zeros"):
        ElasticMap(20, topology="sphere").fit(sheet()).inverse_transform([[1, 0, 0], [0, 0, 0]])


def test_closed_surfaces_are_found():
    a, b = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 1500))
    tube = 2 + 0.7 * np.cos(b)
    surfaces = {
        "torus": np.c_[tube * np.cos(a), tube * np.sin(a), 0.7 * np.sin(b)],
        "cylinder": np.c_[np.cos(a), np.sin(a), b],
        "sphere": np.c_[np.cos(a) * np.sin(b), np.sin(a) * np.sin(b), np.cos(b)],
    }
    for topology, X in surfaces.items():
        assert -ElasticMap((10, 16), topology=topology).fit(X).score(X) < 0.1**2


@pytest.mark.parametrize("options", [{}, {"trimming_radius": 0.5}])
@pytest.mark.parametrize("gaps", [0.0, 0.2])
def test_the_energy_never_rises(device, options, gaps):
    X = torch.tensor(with_gaps(sheet(4000, noise=0.2), gaps), device=device)
    path = ElasticMap((6, 5), tol=1e-7, **options).fit(X).energy_path_
    assert len(path) > 10
    assert np.diff(path).max() < 1e-12 < path[0] - path[-1]


@pytest.mark.slow
def test_gradient_steps_reach_the_minimum_of_em(device):
    X = torch.tensor(sheet(3000, noise=0.1), device=device)
    em = ElasticMap((5, 3), stiffness=10, tol=1e-6).fit(X)
    descent = ElasticMap((5, 3), stiffness=10, solver="gradient").fit(X)
    assert descent.energy_ == pytest.approx(em.energy_, rel=2e-3)
    assert float((descent.nodes_ - em.nodes_).abs().max()) < 0.1


def test_stiffness_does_not_depend_on_the_grid():
    X = sheet(3000)

    def error(side, stiffness):
        return np.sqrt(-ElasticMap((side, side), stiffness=stiffness).fit(X).score(X))

    assert error(24, 10) == pytest.approx(error(12, 10), rel=0.1)
    assert error(12, 1) < error(12, 10) / 1.5 < error(12, 100) / 1.5


def test_a_very_stiff_curve_is_straight():
    X = sheet()
    nodes = ElasticMap(16, topology="line", schedule=[(0, 1e7)]).fit(X).nodes_
    spreads = np.linalg.svd(nodes - nodes.mean(0), compute_uv=False)
    assert spreads[1] < 1e-5 * spreads[0]


def test_a_custom_lattice_equals_the_named_one():
    X, grid = sheet(), make_lattice("rectangle", (6, 5))
    custom = custom_lattice(grid.coordinates, grid.edges, grid.stars, grid.faces[1])
    np.testing.assert_allclose(
        ElasticMap(topology=custom).fit_transform(X),
        ElasticMap((6, 5), border=0, smooth=False).fit_transform(X),
        atol=1e-8,
    )


def test_the_border_spreads_the_points_beyond_it():
    X = sheet()
    for border, piled in ((0, True), (2, False)):
        U = ElasticMap(stiffness=10, border=border).fit_transform(X)
        assert (np.isclose(U, U.max(0)).sum() > 20) == piled


@pytest.mark.parametrize(
    ("make", "noise", "options"),
    [
        (make_swiss_roll, 0.3, {}),
        (make_s_curve, 0.05, {}),
        (make_swiss_roll, 0.0, {"shape": (10, 10)}),
        (make_s_curve, 0.0, {"shape": (6, 18), "topology": "hexagonal"}),
    ],
)
def test_curled_sheets_unroll(device, make, noise, options, tmp_path):
    X, along = make(1500, random_state=7)
    points = X + noise * np.random.default_rng(0).normal(size=X.shape)
    emap = ElasticMap(device=device, **options).fit(points)
    U = emap.transform(points)
    assert np.abs(spearmanr(U, np.c_[along, X[:, 1]]).statistic[:2, 2:]).max(0).min() > 0.95
    assert emap.lattice_.shape == options.get("shape", (20, 5))
    save(emap, tmp_path / "map")
    np.testing.assert_allclose(load(tmp_path / "map").transform(points), U, atol=1e-6)


def test_a_line_follows_a_spiral_despite_missing_values():
    rng = np.random.default_rng(0)
    angle = rng.uniform(np.pi, 6 * np.pi, 600)
    X = with_gaps(np.c_[angle * np.cos(angle), angle * np.sin(angle)] @ rng.normal(size=(2, 60)), 0.02)
    assert abs(spearmanr(ElasticMap(40, topology="line").fit_transform(X)[:, 0], angle).statistic) > 0.99


@pytest.mark.parametrize("topology", ["rectangle", "hexagonal"])
def test_rows_spread_evenly_between_the_grid_lines(topology):
    X = load_digits().data
    U = ElasticMap(topology=topology).fit_transform(X)
    steps = U[:, 0] / (0.75**0.5 if topology == "hexagonal" else 1)
    assert np.mean(np.abs(steps - steps.round()) < 0.05) == pytest.approx(0.1, abs=0.04)
    assert [len(np.unique(column.round(9))) for column in U.T] == [len(X)] * 2


@pytest.mark.parametrize("name", ["bladder.npz", "minilm_sentences.npy"])
def test_distinct_rows_get_distinct_places(data_dir, name):
    X = np.load(data_dir / name)
    X = scale(X["X"].astype(float)) if name == "bladder.npz" else np.unique(X[:1500], axis=0).astype(float)
    U = ElasticMap().fit_transform(X)
    assert np.abs(U - U.round()).min() > 1e-7
    assert len(np.unique(U.round(6), axis=0)) == len(X)


@settings(max_examples=10)
@given(st.sampled_from([name for name in SHAPES if name != "sphere"]), st.integers(0, 10**6), st.booleans())
@pytest.mark.slow
def test_a_projection_is_the_nearest_point_about_it(device, topology, seed, missing):
    X, rng = sheet(200, 8, noise=0.1, seed=seed), np.random.default_rng(seed)
    emap = ElasticMap(SHAPES[topology], topology=topology, stiffness=10, device=device).fit(X)
    X = with_gaps(X, 0.2 * missing)
    U = emap.transform(X)
    moved = emap.inverse_transform(U + 1e-2 * rng.normal(size=U.shape))
    assert np.mean(np.nansum((X - moved) ** 2, 1) < emap.distance(X) ** 2 - 1e-12) == 0
    np.testing.assert_allclose(emap.inverse_transform(U), emap.project(X), atol=1e-9)


def test_the_sheet_is_the_quadratic_spline_through_the_nodes():
    emap = ElasticMap((9, 12), topology="torus").fit(sheet())
    U = np.random.default_rng(0).uniform(-20, 20, (50, 2))
    grid = emap.nodes_.reshape(9, 12, -1)
    expected = [map_coordinates(grid[..., k], U.T, order=2, mode="grid-wrap") for k in range(4)]
    np.testing.assert_allclose(emap.inverse_transform(U), np.transpose(expected), atol=1e-9)


def test_transform_undoes_inverse_transform_also_on_the_border(device):
    emap = ElasticMap(device=device).fit(sheet())
    U = np.random.default_rng(0).uniform(-3, 12, (300, 2))
    np.testing.assert_allclose(emap.transform(emap.inverse_transform(U)), U, atol=1e-7)


def test_trimming_ignores_uniform_noise(device):
    rng = np.random.default_rng(0)
    s = rng.random(700)
    curve = np.c_[2 * s - 1, 0.5 * np.sin(2 * np.pi * s)]
    clean = curve + 0.03 * rng.normal(size=curve.shape)
    noisy = np.r_[clean, rng.uniform(-1, 1, (300, 2))]

    def error(X, radius):
        emap = ElasticMap(30, topology="line", trimming_radius=radius, device=device).fit(X)
        return np.sqrt(-emap.score(curve))

    assert error(noisy, "auto") < 2 * error(clean, None) < error(noisy, None)


def test_gaps_are_imputed_from_the_map(device):
    truth = sheet(800) @ np.random.default_rng(0).normal(size=(4, 12))
    X = with_gaps(truth)
    filled = ElasticMap(device=device).fit(X).impute(X)
    np.testing.assert_array_equal(filled[~np.isnan(X)], X[~np.isnan(X)])
    assert np.abs(filled - truth).sum() < 0.15 * np.abs(truth - truth.mean(0))[np.isnan(X)].sum()


def test_wide_data_fit_in_their_span_as_they_would_outside_it(device):
    X = torch.tensor(sheet(40, 300), device=device)
    # Repeating the rows changes nothing, but makes the data tall.
    wide, tall = (ElasticMap((4, 4)).fit(data) for data in (X, X.repeat(8, 1)))
    torch.testing.assert_close(wide.nodes_, tall.nodes_)


@pytest.mark.parametrize("X", [load_digits().data, scale(load_wine().data)], ids=["digits", "wine"])
def test_a_map_beats_two_principal_components(X):
    emap, pca = ElasticMap().fit(X[::2]), PCA(2).fit(X[::2])
    for rows in (X[::2], X[1::2]):
        curved, flat = emap.project(rows), pca.inverse_transform(pca.transform(rows))
        assert metrics.rms_distance(rows, curved) < metrics.rms_distance(rows, flat)
        assert metrics.qnp(rows, curved) >= metrics.qnp(rows, flat)


def test_the_bladder_map_beats_the_published_one(data_dir):
    X = np.load(data_dir / "bladder.npz")["X"].astype(float)
    X = scale(X[:, np.argsort(-X.var(0))[:3000]])
    P = ElasticMap().fit(X).project(X)
    assert metrics.rms_distance(X, P) < 40.6
    assert metrics.qdm(X, P) > 0.87
    assert metrics.qdm(X, P, "spearman") > 0.68
    assert metrics.qnp(X, P) > 0.53


def test_principal_points_are_k_means(device):
    X, labels = make_blobs(3000, 5, centers=12, random_state=0)
    points = PrincipalPoints(12, tol=0, device=device).fit(X)
    assert adjusted_rand_score(points.labels_, labels) > 0.99
    lloyd = KMeans(12, init=points.nodes_, n_init=1, tol=0).fit(X)
    np.testing.assert_allclose(points.nodes_, lloyd.cluster_centers_, atol=1e-7)
    assert points.energy_ == pytest.approx(lloyd.inertia_ / len(X))


def test_no_centre_is_wasted_on_noisy_data(device):
    X = star_data(12_000, n_features=30, noise=0.06)[0]
    assert PrincipalPoints(150, tol=1e-2, device=device).fit(X).masses_.min() > 0


def test_points_need_as_many_distinct_rows():
    with pytest.raises(ValueError, match="3 distinct rows"):
        PrincipalPoints(4).fit(np.eye(3).repeat(5, 0))


def test_points_tell_apart_rows_that_are_equally_far_from_everything():
    X = np.eye(24).repeat(np.resize([100, 80, 60, 40, 10], 24), 0)
    assert len(set(PrincipalPoints(12).fit(X).labels_)) == 12
    assert PrincipalPoints(24).fit(X).energy_ == pytest.approx(0, abs=1e-12)


def test_a_few_corrupt_cells_leave_the_map_alone():
    X = sheet(1000, 10)
    corrupt = X.copy()
    corrupt[[3, 4, 5], [0, 5, 9]] = 9999
    assert ElasticMap().fit(corrupt).score(X) == pytest.approx(ElasticMap().fit(X).score(X), rel=0.05)
    assert not len(ElasticMap(drop_far_rows=False).fit(corrupt).far_rows_)


def test_trimmed_points_leave_outliers_unowned():
    X = np.r_[make_blobs(300, centers=[[0, 0], [9, 0]], cluster_std=0.3, random_state=0)[0], [[1e3, 1e3]]]
    points = PrincipalPoints(2, trimming_radius=3).fit(X)
    assert points.labels_[-1] == -1
    assert points.trimmed_share_ == pytest.approx(1 / 301)
    np.testing.assert_allclose(np.sort(points.nodes_[:, 0]), [0, 9], atol=0.1)


@pytest.mark.parametrize("model", [ElasticMap(), PrincipalPoints(3)], ids=repr)
@pytest.mark.parametrize("n_features", [3, 40])
def test_the_automatic_radius_spares_ordinary_points(model, n_features):
    X = make_blobs(600, n_features, random_state=0)[0]
    X[:6] += 100
    assert 0.0099 < clone(model).set_params(trimming_radius="auto").fit(X).trimmed_share_ < 0.03


def test_colourings(device):
    X = torch.tensor(sheet(2000), device=device)
    emap = ElasticMap().fit(X)
    along = emap.nodes_[:, 0]
    torch.testing.assert_close(colorings.by_feature(emap, 0).values, along)
    torch.testing.assert_close(colorings.by_function(emap, lambda P: P.sum(1)).values, emap.nodes_.sum(1))

    known = X[:, 0].clone()
    known[::2] = torch.nan
    nearest = known[1::2][torch.cdist(emap.nodes_, X[1::2]).topk(5, largest=False).indices]
    field = colorings.by_values(emap, X, known)
    torch.testing.assert_close(
        (field.values, field.uncertainty), (nearest.mean(1), nearest.std(1, correction=0))
    )

    field = colorings.by_classes(emap, X, np.where(host(X[:, 0]) > 0.2, "right", "left"), k=30)
    clear = (along - 0.2).abs() > 0.4
    assert field.classes == ["left", "right"]
    assert torch.equal(field.values[clear], (along[clear] > 0.2).long())
    assert field.uncertainty[clear].max() == 0 < field.uncertainty.max()


def test_density_integrates_to_one_across_a_seam():
    X = sheet()
    emap = ElasticMap(20, topology="ring").fit(X)
    density = colorings.by_density(emap, X, bandwidth=1.0, at=np.arange(0, 20, 0.1)[:, None])
    assert density.values.sum() * 0.1 == pytest.approx(1, abs=1e-6)


def test_features_go_by_name():
    frame = pd.DataFrame(sheet(), columns=list("abcd"))
    emap = ElasticMap().fit(frame)
    np.testing.assert_allclose(colorings.by_feature(emap, "c").values, emap.nodes_[:, 2])
    assert colorings.by_values(emap, frame, frame["a"]).values.shape == (100,)
    with pytest.raises(ValueError, match="no feature 'e'"):
        colorings.by_feature(emap, "e")
