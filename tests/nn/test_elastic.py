import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torchid
from torchid.elastic.maps.lattices import custom_lattice
from torchid.nn import ElasticLayer


def saddle(n=300, seed=0):
    u = np.random.default_rng(seed).normal(size=(n, 4)) * [1, 0.7, 0.05, 0.05]
    return u + np.outer(u[:, 0] * u[:, 1], [0, 0, 0.5, 0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchid.ElasticMap((5, 4), trimming_radius=0.5, smooth=False),
        lambda: torchid.ElasticMap((4, 5), topology="cylinder", smooth=False),
        lambda: torchid.ElasticMap(20, topology="sphere"),
        lambda: torchid.PrincipalTree(n_nodes=10),
        lambda: torchid.PrincipalCircle(n_nodes=8),
        lambda: torchid.PrincipalPoints(5),
    ],
)
def test_a_layer_from_an_estimator_computes_as_it_does(make, device):
    X, new = torch.tensor(saddle(), device=device), torch.tensor(saddle(seed=1), device=device)
    fitted = make().fit(X)
    layer = ElasticLayer.from_estimator(fitted, dtype=torch.float64)
    with torchid.memory_budget(2**20):
        projected = layer.project(new)
    torch.testing.assert_close(projected, fitted.project(new))
    assert layer.energy(X).item() == pytest.approx(fitted.energy_)
    assert layer.energy().item() == pytest.approx(fitted.energy_ - fitted.mse_)
    if isinstance(fitted, torchid.ElasticMap):
        torch.testing.assert_close(layer(new.view(10, 30, 4)), fitted.transform(new).view(10, 30, -1))
    elif len(fitted.edges_):
        torch.testing.assert_close(layer(fitted.nodes_), fitted.metro_layout())
    assert layer.nodes.data_ptr() != fitted.nodes_.data_ptr()


def test_descent_on_a_fresh_layer_reaches_the_energy_of_em(device):
    X = torch.tensor(saddle(), dtype=torch.float32, device=device)
    layer = ElasticLayer(4, (4, 4)).to(device)
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        layer.energy(X).backward()
        optimizer.step()
    assert layer.energy(X).item() == pytest.approx(torchid.ElasticMap((4, 4)).fit(X).energy_, rel=0.05)


FORK = custom_lattice([[0, 0], [1, 0], [-1, 1], [-1, -1]], [[0, 1], [0, 2], [0, 3]])


@pytest.mark.parametrize("topology", ["rectangle", "torus", FORK])
@pytest.mark.parametrize("method", ["transform", "project", "energy"])
@pytest.mark.slow
def test_gradcheck_in_points_and_nodes(topology, method, device):
    layer = ElasticLayer(4, (3, 3), topology=topology, border=1).to(device, torch.float64)
    Z = torch.tensor(saddle(12), device=device, requires_grad=True)
    layer.nodes.data += torch.tensor(saddle(len(layer.nodes), 1), device=device) / 10
    assert torch.autograd.gradcheck(lambda Z, _: getattr(layer, method)(Z), (Z, layer.nodes))


def outputs_and_gradients(layer, Z):
    Z = Z.detach().requires_grad_()
    result = layer(Z)
    return result, *torch.autograd.grad(result.square().sum() + layer.energy(Z), (Z, layer.nodes))


def test_autocast_state_dict_and_dtypes(device):
    Z = torch.tensor(saddle(), device=device).bfloat16()
    trained = ElasticLayer.from_estimator(torchid.ElasticMap((4, 4), stiffness=3).fit(saddle())).to(device)
    layer = ElasticLayer(4, (4, 4)).to(device)
    layer.load_state_dict(trained.state_dict())
    with torch.autocast(device.type, torch.bfloat16):
        cast = outputs_and_gradients(layer, Z)
    torch.testing.assert_close(cast, outputs_and_gradients(trained, Z), rtol=0, atol=0)
    assert layer.bfloat16()(Z).dtype == torch.bfloat16


def test_it_compiles_to_one_graph(device):
    layer = ElasticLayer(4, (3, 4), topology="cylinder", border=1).to(device)
    Z = torch.tensor(saddle(), dtype=torch.float32, device=device)

    def loss(Z):
        return layer(Z).sum() + layer.energy(Z)

    compiled, plain = torch.compile(loss, fullgraph=True, backend="aot_eager")(Z), loss(Z)
    torch.testing.assert_close(compiled, plain)
    torch.testing.assert_close(*(torch.autograd.grad(value, layer.nodes) for value in (compiled, plain)))


def test_it_traces_without_data():
    layer = ElasticLayer(4, (3, 3)).to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        Z = torch.empty(7, 4, device="meta")
        assert (layer(Z) + layer.energy(Z)).shape == (7, 2)


def test_collapsed_nodes_give_finite_gradients():
    layer = ElasticLayer(4, (3, 3), output="projection")
    torch.nn.init.zeros_(layer.nodes)
    assert all(part.isfinite().all() for part in outputs_and_gradients(layer, torch.tensor(saddle()).float()))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"shape \(..., 4\)"):
        ElasticLayer(4)(torch.zeros(5, 3))
    with pytest.raises(ValueError, match="output"):
        ElasticLayer(4, output="nodes")
    with pytest.raises(ValueError, match="not fitted"):
        ElasticLayer.from_estimator(torchid.ElasticMap())
    with pytest.raises(MemoryError, match="GB"):
        ElasticLayer(10**12)


@pytest.mark.parametrize("output", ["coordinates", "projection"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others(output, value, device):
    layer, Z = ElasticLayer(4, (3, 3), output=output).to(device), torch.tensor(saddle(20), device=device)
    expected = layer(Z)
    Z[7, 2] = value
    found, others = layer(Z), torch.arange(20, device=device) != 7
    assert found[7].isnan().all()
    torch.testing.assert_close(found[others], expected[others])


@given(st.sampled_from(["line", "rectangle", "cube"]), st.floats(0, 1), st.integers(0, 99))
def test_the_near_faces_hold_the_nearest_point_however_crumpled_the_map(topology, crumpling, seed):
    generator = torch.Generator().manual_seed(seed)
    layer = ElasticLayer(5, 3, topology=topology, border=1, dtype=torch.float64)
    layer.nodes.data += crumpling * torch.randn(layer.nodes.shape, generator=generator)
    Z = 2 * torch.randn(20, 5, generator=generator).double()
    vertices = layer.lattice.vertices(layer.nodes.detach())
    least = torch.cdist(Z, vertices).amin(1)
    for faces in layer.lattice.faces:
        corners = vertices[faces]
        edges, offsets = (corners[:, 1:] - corners[:, :1]).mT, (Z - corners[:, :1]).mT
        weights = torch.linalg.lstsq(edges, offsets, driver="gelsd").solution
        inside = (weights >= 0).all(1) & (weights.sum(1) <= 1)
        least = least.minimum((offsets - edges @ weights).norm(dim=1).where(inside, torch.inf).amin(0))
    torch.testing.assert_close((layer.project(Z) - Z).norm(dim=1), least)


def test_codes_are_the_nearest_nodes_and_pass_the_gradient_straight_through(device):
    layer = ElasticLayer(4, (5, 5), output="node").to(device)
    Z = torch.tensor(saddle(), dtype=torch.float32, device=device).view(10, 30, 4).requires_grad_()
    nearest = (Z[:, :, None] - layer.nodes).norm(dim=-1).argmin(-1)
    assert torch.equal(layer.nearest_node(Z), nearest)
    assert torch.equal(layer(Z), layer.nodes[nearest])
    assert (torch.autograd.grad(layer(Z).sum(), Z)[0] == 1).all()
    assert ElasticLayer(4, output="code").to(device)(Z / 0).unique().tolist() == [-1]


def test_a_fresh_layer_after_batch_norm_works_alike_in_eval_mode():
    train, held_out = torch.tensor(load_digits().data / 16).float()[torch.randperm(1797)].split(1400)
    encoder = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8), nn.BatchNorm1d(8, affine=False))
    layer, decoder = ElasticLayer(8, (8, 8), output="projection"), nn.Linear(8, 64)
    model = nn.Sequential(encoder, layer, decoder)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        codes = encoder(batch := train[torch.randint(1400, (128,))])
        optimizer.zero_grad()
        ((decoder(layer(codes)) - batch).square().mean() + 0.005 * layer.energy(codes)).backward()
        optimizer.step()
    assert encoder[3].running_var.min() > 100 * encoder[3].eps
    in_eval, in_training = (
        (model.train(mode)(held_out) - held_out).square().mean().item() for mode in (False, True)
    )
    assert in_eval == pytest.approx(in_training, rel=0.05)
