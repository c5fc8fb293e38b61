import copy
import math

import pytest
import torch
from hypothesis import given, strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import torchid
from torchid.nn import DimensionLoss, IntrinsicDimension, MemoryQueue


def normal(*shape, seed=0, device="cpu", dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).to(device)


def brute_force(Z, k, reference=None):
    """Per-point estimates from all coordinate differences, in float64."""
    points = Z if reference is None else reference
    squares = (Z.double()[:, None] - points.double()).square().sum(-1)
    r = squares.masked_fill(squares == 0, math.inf).topk(k, largest=False).values.sqrt()
    return (k - 1) / (r[:, -1:] / r[:, :-1]).log().sum(1)


def harmonic(values):
    return 1 / (1 / values).mean()


def value_and_gradient(function, Z, *args):
    Z = Z.detach().requires_grad_()
    value = function(Z, *args)
    return value.detach(), torch.autograd.grad(value.sum(), Z)[0]


@pytest.mark.parametrize("with_reference", [False, True])
def test_value_and_gradient_equal_brute_force(with_reference, device):
    Z = normal(200, 12, device=device) + 100
    reference = normal(300, 12, seed=1, device=device) + 100 if with_reference else None
    ours = value_and_gradient(lambda Z: IntrinsicDimension(8)(Z, reference=reference), Z)
    truth = value_and_gradient(lambda Z: harmonic(brute_force(Z, 8, reference)).float(), Z)
    torch.testing.assert_close(ours, truth, rtol=1e-4, atol=1e-6)


def test_it_equals_the_estimator_with_exact_and_near_copies(device):
    Z = normal(300, 5, device=device)
    Z = torch.cat([Z, Z[:40], Z[:1].expand(30, -1), Z[50:90] * (1 + 2e-7)])
    fit = torchid.MLE(k=10).fit(Z)
    assert fit.n_duplicates_ == 110
    torch.testing.assert_close(IntrinsicDimension()(Z), fit.dimension_.float())
    torch.testing.assert_close(IntrinsicDimension(pointwise=True)(Z), fit.dimension_pw_.float())


def views(noise, n_views=4, n_features=32, device="cpu"):
    samples = normal(64, n_features, dtype=torch.float64).repeat(n_views, 1)
    return (samples + noise * normal(*samples.shape, seed=1, dtype=torch.float64)).to(device)


@pytest.mark.parametrize(("n_views", "queued"), [(4, False), (2, False), (4, True)])
def test_views_fade_into_one_point(n_views, queued, device):
    layer = IntrinsicDimension(queue=MemoryQueue(64, 32) if queued else None).to(device)
    layer(normal(64, 32, seed=2, device=device))
    layer.eval()
    noises = [*(0.8 * 0.9**step for step in range(12)), 0.03, 0.023, 1e-4, 1e-9, 0]
    results = [value_and_gradient(layer, views(noise, n_views, device=device)) for noise in noises]
    values, gradients = (torch.stack(column) for column in zip(*results, strict=True))
    # Before any views are found, the plain estimate falls by up to a fifth with each of these steps.
    assert values.log().diff().abs().max() < 0.25
    assert gradients.norm(dim=-1).min() > 0
    # Its direction turns wherever two neighbours swap places, as on independent points.
    assert gradients.flatten(1).norm(dim=1).log().diff().abs().max() < 0.7
    torch.testing.assert_close(gradients[-2], gradients[-1], rtol=1e-4, atol=1e-7)
    samples = views(0, 1, device=device)
    reference = torch.cat([samples, normal(64, 32, seed=2, device=device)]) if queued else None
    torch.testing.assert_close(values[-2:], harmonic(brute_force(samples, 10, reference)).expand(2))


def test_the_gradient_of_blended_views_is_the_derivative(device):
    Z = torch.stack([views(0.05, 3, 8, device)[:150], normal(150, 8, dtype=torch.float64, device=device)])
    for layer in IntrinsicDimension(4), IntrinsicDimension(4, pointwise=True):
        assert torch.autograd.gradcheck(layer, Z.requires_grad_(), fast_mode=True)
    torch.testing.assert_close(IntrinsicDimension(4)(Z), torch.stack([*map(IntrinsicDimension(4), Z)]))


def test_a_masked_batch_equals_a_loop(device):
    Z, sizes = normal(2, 2, 60, 6, device=device), torch.tensor([[60, 11], [35, 48]], device=device)
    mask = torch.arange(60, device=device).flip(0) < sizes[..., None]
    values, gradients = value_and_gradient(IntrinsicDimension(), Z.where(mask[..., None], math.nan), mask)
    for at in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        alone = value_and_gradient(IntrinsicDimension(), Z[at][mask[at]])
        torch.testing.assert_close((values[at], gradients[at][mask[at]]), alone)
    assert not gradients[~mask].any()
    assert not IntrinsicDimension(pointwise=True)(Z, mask)[~mask].any()


@given(st.integers(0, 10**6), st.sampled_from([1e-20, 1.0, 1e20]), st.floats(0, 10))
def test_order_rotation_shift_and_units_change_nothing(seed, scale, shift):
    Z, rotation = (
        normal(80, 6, seed=seed, dtype=torch.float64),
        torch.linalg.qr(normal(6, 6, seed=seed).double()).Q,
    )
    moved = ((Z.flip(0) @ rotation + shift) * scale).float()
    before, state = moved.clone(), torch.get_rng_state()
    value, gradient = value_and_gradient(IntrinsicDimension(5), moved)
    expected = value_and_gradient(IntrinsicDimension(5), Z)
    torch.testing.assert_close(
        (value.double(), gradient.double().flip(0) @ rotation.T * scale), expected, rtol=1e-3, atol=1e-5
    )
    assert torch.equal(moved, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_reference_may_hold_the_batch_and_repeat_itself(device):
    Z = normal(100, 5, device=device)
    reference = torch.cat([Z, normal(100, 5, seed=1, device=device)]).requires_grad_()
    expected = harmonic(brute_force(Z, 10, reference)).float()
    value = IntrinsicDimension()(Z * (1 + 2e-7), reference=reference.repeat(3, 1))
    torch.testing.assert_close(value, expected.detach(), rtol=1e-4, atol=0)
    assert not value.requires_grad


def test_the_queue_holds_the_latest_training_points(device):
    batches = normal(4, 30, 5, device=device)
    layer = IntrinsicDimension(queue=MemoryQueue(50, 5)).to(device)
    torch.testing.assert_close(layer(batches[0]), IntrinsicDimension()(batches[0]))
    layer(batches[1], torch.arange(30, device=device) < 25)
    with pytest.raises(ValueError, match="NaN"):
        layer(batches[2] * math.nan)
    restored = IntrinsicDimension(queue=MemoryQueue(50, 5)).to(device).eval()
    restored.load_state_dict(layer.state_dict())
    restored(batches[2])
    reference = torch.cat([batches[3, :4], batches[1, :25], batches[0, :25]])
    torch.testing.assert_close(
        restored(batches[3, :4]), harmonic(brute_force(batches[3, :4], 10, reference)).float()
    )


@pytest.mark.parametrize(
    "function",
    [
        IntrinsicDimension(4),
        IntrinsicDimension(4, pointwise=True),
        DimensionLoss(2, k=4),
        DimensionLoss(direction="up", k=4, pointwise=True),
        lambda Z: DimensionLoss(2, k=4)(Z, torch.arange(24).view(2, 12) % 5 > 0),
        lambda Z: DimensionLoss(2, k=4)(Z, reference=normal(20, 3, seed=1)),
    ],
)
def test_gradcheck(function, device):
    Z = normal(2, 12, 3, dtype=torch.float64, device=device).requires_grad_()
    assert torch.autograd.gradcheck(function, Z, fast_mode=True)


DEGENERATE = {
    "copies": lambda Z: torch.cat([Z[:100], Z[:28]]),
    "a close pair": lambda Z: torch.cat([Z[:-1], Z[:1] + 1e-4 * Z[1:2]]),
    "near copies": lambda Z: torch.cat([Z[:64], Z[:64] + 1e-6 * Z[64:]]),
    "a tight cluster": lambda Z: torch.cat([Z[:100], 1e-3 * Z[100:]]),
    "three points": lambda Z: Z[torch.arange(128) % 3],
    "collapsed": lambda Z: Z[:1].expand(128, -1),
    "collapsed but for rounding": lambda Z: Z[:1] + 1e-7 * Z,
    "zeros": torch.zeros_like,
    "equidistant": lambda Z: torch.eye(128, device=Z.device),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("n_features", [2, 16])
@pytest.mark.parametrize("queued", [False, True])
def test_degenerate_batches_stay_bounded(case, n_features, queued, device):
    clean = normal(128, n_features, device=device)
    Z = DEGENERATE[case](clean)
    loss = DimensionLoss(direction="up", queue=MemoryQueue(64, Z.shape[1]) if queued else None).to(device)
    value, gradient = value_and_gradient(loss, Z)
    usual = value_and_gradient(DimensionLoss(direction="up"), clean)[1]
    assert value.abs() < 8
    assert gradient.abs().max() < 100 * usual.abs().max()


def test_a_collapsed_cloud_reads_zero_and_spares_its_batch(device):
    Z = normal(2, 50, 4, device=device)
    Z[0] = 7
    assert IntrinsicDimension()(Z).tolist() == pytest.approx([0, float(IntrinsicDimension()(Z[1]))])


def test_the_forms_of_the_loss():
    Z = normal(3, 100, 4)
    log_d = IntrinsicDimension()(Z).log()
    below, above = ((log_d - math.log(target)).square().mean() for target in (2, 9))
    forms = {(2, None): below, (2, "down"): below, (2, "up"): 0, (9, "up"): above, (9, "down"): 0}
    forms |= {(None, "down"): log_d.mean(), (None, "up"): -log_d.mean()}
    for settings, expected in forms.items():
        assert float(DimensionLoss(*settings)(Z)) == pytest.approx(float(expected))


def test_the_loss_on_each_point(device):
    Z = normal(100, 6, device=device)
    for loss, form in [
        (DimensionLoss(direction="up", pointwise=True), lambda d: -d.log()),
        (DimensionLoss(5, "down", pointwise=True), lambda d: (d / 5).log().relu().square()),
    ]:
        truth = value_and_gradient(lambda Z, form=form: form(brute_force(Z, 10)).mean().float(), Z)
        torch.testing.assert_close(value_and_gradient(loss, Z), truth, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("n_rows", [1, 2, 3, 10])
def test_a_short_batch_uses_the_neighbours_it_has(n_rows, device):
    Z = normal(30, 5, device=device)
    value, gradient = value_and_gradient(DimensionLoss(2), Z[:n_rows])
    masked = value_and_gradient(DimensionLoss(2), Z, torch.arange(30, device=device) < n_rows)
    torch.testing.assert_close((value, gradient), (masked[0], masked[1][:n_rows]))
    expected = (harmonic(brute_force(Z[:n_rows], n_rows - 1)) / 2).log().square() if n_rows > 2 else 0
    assert float(value) == pytest.approx(float(expected), rel=1e-4)
    assert bool(gradient.any()) == (n_rows > 2)


@pytest.mark.parametrize("overflowed", [slice(3, 4), slice(None)])
def test_a_scaler_skips_an_overflowed_batch_and_the_queue_survives_it(overflowed):
    shift, Z = torch.zeros(40, 5, requires_grad=True), normal(40, 5)
    optimizer, scaler = torch.optim.SGD([shift], 0.1), torch.amp.GradScaler("cpu")
    loss, broken = DimensionLoss(2, queue=MemoryQueue(64, 5)), normal(40, 5, seed=1)
    broken[overflowed, 0] = math.inf
    for batch in broken, Z:
        optimizer.zero_grad()
        value = loss(batch + shift)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(value.isfinite()) == bool(shift.any()) == (batch is Z)
    assert shift.isfinite().all()


def queue_after_training(rank, group):
    layer = IntrinsicDimension(queue=MemoryQueue(60, 5))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.PReLU(init=1), layer))
    for batch in normal(3, 20, 5, seed=rank):
        model(batch).backward()
    overflowed = DimensionLoss(2)(normal(20, 5) / rank, process_group=group)
    return layer.state_dict()["queue.points"].numpy(), float(overflowed)


def test_each_rank_keeps_its_own_queue_and_all_see_an_overflow(run_ranks):
    for rank, (points, overflowed) in enumerate(run_ranks(queue_after_training, 2)):
        assert math.isnan(overflowed)
        torch.testing.assert_close(torch.as_tensor(points), normal(3, 20, 5, seed=rank).flip(0).flatten(0, 1))


@pytest.mark.parametrize("target", [2, 9])
@pytest.mark.slow
def test_descent_reaches_the_target(target, device):
    Z = (normal(200, 16, device=device) * 0.7 ** torch.arange(16, device=device)).requires_grad_()
    optimizer, loss = torch.optim.Adam([Z], 0.01), DimensionLoss(target)
    for _ in range(80):
        optimizer.zero_grad()
        loss(Z).backward()
        optimizer.step()
    assert float(harmonic(brute_force(Z.detach(), 10))) == pytest.approx(target, rel=0.1)


def test_autocast_changes_nothing(device):
    Z = normal(200, 32, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        value, gradient = value_and_gradient(DimensionLoss(3), Z)
    expected = value_and_gradient(DimensionLoss(3), Z.float())
    assert torch.equal(value, expected[0])
    assert torch.equal(gradient, expected[1].bfloat16())


@pytest.mark.parametrize("queued", [False, True])
def test_it_compiles_to_one_graph(queued, device):
    loss = DimensionLoss(3, queue=MemoryQueue(64, 8) if queued else None).to(device)
    compiled = torch.compile(copy.deepcopy(loss), fullgraph=True, backend="aot_eager")
    for Z in normal(50, 8, device=device), views(0.01, 2, 8, device).float():
        mask = Z[:, 0] < 1
        torch.testing.assert_close(value_and_gradient(compiled, Z, mask), value_and_gradient(loss, Z, mask))


@pytest.mark.parametrize("queued", [False, True])
def test_the_loss_reads_nothing_on_the_host_and_stays_on_its_device(queued):
    with FakeTensorMode():
        with torch.device("meta"):
            loss = DimensionLoss(3, queue=MemoryQueue(64, 8) if queued else None)
            Z, mask = torch.empty(50, 8), torch.ones(50, dtype=torch.bool)
        value, gradient = value_and_gradient(loss, Z, mask)
    assert (value.shape, gradient.shape, gradient.device.type) == ((), (50, 8), "meta")


def test_backward_saves_nothing_larger_than_the_points_and_their_neighbours():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        DimensionLoss(3)(normal(500, 16).requires_grad_())
    assert max(sizes) == 500 * 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda Z: IntrinsicDimension()(Z[:10]), "at least 11 points; got 10"),
        (lambda Z: IntrinsicDimension()(Z, torch.arange(40) < 7), "at least 11 points in each cloud; got 7"),
        (
            lambda Z: IntrinsicDimension()(Z.index_fill(0, torch.tensor(5), math.nan)),
            "NaN at row 5, column 0",
        ),
        (lambda Z: DimensionLoss(3)(Z[0]), "shape"),
        (lambda Z: DimensionLoss(3)(Z, Z[0] > 0), "mask must have shape"),
        (lambda Z: DimensionLoss(3)(Z, reference=Z[:, :2]), "reference must have"),
        (lambda Z: DimensionLoss(3)(Z[:0], reference=Z), "empty"),
        (lambda Z: DimensionLoss(3, queue=MemoryQueue(20, 5))(Z), "queue needs"),
        (lambda Z: DimensionLoss(), "needs a target"),
        (lambda Z: DimensionLoss(0), "target"),
        (lambda Z: IntrinsicDimension(k=1), "at least 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(40, 4))
