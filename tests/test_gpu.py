"""What CUDA refuses and the CPU allows, and that the simulated GPU refuses it too."""

import functools

import numpy as np
import pytest
import torch
from sklearn.base import clone

import torchid
from tests.estimators import NAMES, data_for, outputs, small
from torchid.cuda_graphs import CudaGraphStep
from torchid.numerics import eigenvalues, smaller_gram


@pytest.fixture
def card(device):
    if device.type != "simulated":
        pytest.skip("needs --device simulated")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "two devices"),
        (lambda x: torch.ones(3)[x.long()], "two devices"),
        (lambda x: torch.zeros(()).add_(x.sum()), "two devices"),
        (lambda x: x.uniform_(generator=torch.Generator()), "generator of cpu"),
        (lambda x: x.long()[None] @ x.long()[:, None], "CUDA has no mm"),
        (lambda x: x.numpy(), "to numpy"),
    ],
)
def test_operands_that_cuda_refuses(card, device, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device=device))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: float(x.sum()),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.long().bincount(),
        lambda x: x.cpu(),
        lambda x: x.new_tensor([1.0, 2.0]),
        lambda x: torch.linalg.cholesky(x.diag()),
    ],
)
def test_a_captured_step_may_not_wait(card, device, step):
    with pytest.warns(RuntimeWarning, match="being captured"):
        CudaGraphStep(functools.partial(step, torch.ones(3, device=device)), device, plain_calls=0)()


def test_a_replayed_step_keeps_the_python_values_that_it_was_captured_with(card, device):
    total, amounts = torch.zeros((), device=device), iter([1, 10, 100])
    step = CudaGraphStep(lambda: total.copy_(total + next(amounts)), device, plain_calls=1)
    for _ in range(3):
        step()
    assert total == 21


def test_repeated_captures_do_not_pile_up_memory(card, device):
    from tests.simulated_gpu import POOLS

    x, reserved = torch.zeros(3, device=device), []
    for _ in range(200):
        CudaGraphStep(lambda: x.add_(1), device, plain_calls=0)()
        reserved.append(POOLS.reserved())
    assert x.tolist() == [200] * 3
    assert 0 < max(reserved[100:]) <= max(reserved[:20]) < 2**28


def test_a_capture_without_room_falls_back_to_plain_calls(card, device, monkeypatch):
    X = data_for("ElasticMap")
    expected = small("ElasticMap", device=device).fit(X).nodes_
    monkeypatch.setattr("tests.simulated_gpu.POOLS.room", 0)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        np.testing.assert_allclose(small("ElasticMap", device=device).fit(X).nodes_, expected, atol=1e-9)


@pytest.fixture
def counts(card):
    from tests.simulated_gpu import CARD

    CARD.counts.clear()
    return CARD.counts


def test_a_small_fit_takes_few_launches_and_reads(counts, device):
    """Half of the 235 and 7 that the first release took."""
    X = torchid.datasets.random_manifold(3000, 8, 50, random_state=0)
    expected, X = torchid.TwoNN().fit(X), X.to(device)
    counts.clear()
    found = torchid.TwoNN().fit(X)
    assert 0 < counts["launches"] <= 117
    assert 0 < counts["waits"] <= 3
    torch.testing.assert_close(found.interval_.cpu(), expected.interval_, rtol=1e-5, atol=0)


@pytest.mark.parametrize("estimator", [torchid.TwoNN, torchid.MLE])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_check_that_waits_for_a_read_still_names_the_cause(device, estimator, value):
    X = torchid.datasets.random_manifold(400, 3, 8, random_state=0)
    X[7, 2] = value
    for rows in (X, X[6:8]):
        with pytest.raises(ValueError, match=r"contains (NaN|inf) at row [17], column 2"):
            estimator().fit(rows.to(device))


def test_a_map_multiplies_in_float32(counts, device):
    X = torchid.datasets.random_manifold(20_000, 4, 12, random_state=0).float()
    fitted = torchid.ElasticMap((8, 8)).fit(X.to(device))
    assert counts[torch.float64] < 0.1 * counts[torch.float32]
    assert fitted.energy_ == pytest.approx(torchid.ElasticMap((8, 8)).fit(X).energy_, rel=1e-3)
    for use in (fitted.nearest_node, torchid.nn.ElasticLayer.from_estimator(fitted)):
        counts.clear()
        use(X.to(device))
        assert counts[torch.float64] == 0 < counts[torch.float32]


def test_nodes_that_float32_cannot_tell_apart_take_float64(counts, device):
    rng = np.random.default_rng(0)
    centres = np.array([[-1, 0], [1, 0], [1, 1e-5]])
    labels = rng.integers(3, size=100_000)
    X = torch.tensor(
        centres[labels] + 1e-7 * rng.normal(size=(len(labels), 2)), dtype=torch.float32, device=device
    )
    fitted = torchid.PrincipalPoints(3, init=centres).fit(X)
    np.testing.assert_array_equal(fitted.labels_.cpu(), labels)
    np.testing.assert_allclose(fitted.masses_.cpu(), np.bincount(labels) / len(labels))


def test_atomic_sums_and_reduced_products_lose_bits(card, device, request):
    x = torch.rand(2000, generator=torch.Generator().manual_seed(0)).to(device)
    assert len({float(x.new_zeros(1).index_add_(0, x.long(), x)) for _ in range(30)}) > 1
    with torch.autocast(device.type, torch.bfloat16):
        assert (x[None] @ x[:, None]).dtype == torch.bfloat16
    exact = x[None] @ x[:, None]
    request.addfinalizer(functools.partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("high")
    assert 1e-4 < 1 - x[None] @ x[:, None] / exact < 1e-2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", NAMES)
def test_fits_run_where_torch_must_be_deterministic(device, request, name):
    """This also fills new tensors with NaN, which shows any that is read before it is written."""
    X, model = data_for(name), small(name).set_params(device=device)
    expected = outputs(clone(model).fit(X), X)
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)
    found = outputs(model.fit(X), X)
    for key in [key for key, value in expected.items() if isinstance(value, np.ndarray | np.number)]:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6, atol=1e-9, err_msg=key)


def test_a_large_search_runs_where_torch_must_be_deterministic(device, request):
    X = torchid.datasets.random_manifold(1500, 4, 64, random_state=0).to(device)
    mask = torch.arange(1500, device=device) % 20 > 0
    expected = torchid.MLE().fit(X[mask]).dimension_
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)
    torch.testing.assert_close(torchid.nn.IntrinsicDimension(20)(X, mask), expected.float())
    assert torchid.estimate(X[:40].repeat(1, 4)).interval.isfinite().all()


def test_the_spectra_of_very_many_patches(device):
    rows = np.random.default_rng(0).normal(size=(2, 20_000, 5, 2))
    found = eigenvalues(smaller_gram(torch.tensor(rows, device=device)))
    np.testing.assert_allclose(found.cpu(), np.linalg.svd(rows, compute_uv=False) ** 2, rtol=1e-9)


def everything_over_ranks(X, device, group=None):
    """Results for all the rows, and then those for each row."""
    where, over = {"device": device}, {"process_group": group}
    Z = torch.as_tensor(X).to(device, copy=True).requires_grad_()
    loss = torchid.nn.DimensionLoss(2)(Z, **over)
    loss.backward()
    accumulator = torchid.nn.DimensionAccumulator(max_points=200)
    for batch in Z.detach().split(64) if len(Z) else ():
        accumulator.update(batch)
    mle = torchid.MLE(**where).fit(X, **over)
    ratios = [torchid.TwoNN(**where), torchid.Gride(**where), torchid.dimension.MOM(**where)]
    elastic = [torchid.ElasticMap((4, 4), **where), torchid.PrincipalTree(8, **where)]
    mixtures = [torchid.Hidalgo(random_state=0, **where), torchid.BNPHidalgo(random_state=0, **where)]
    exact = [
        loss.detach(),
        accumulator.compute(group).dimension,
        *(model.fit(X, **over).dimension_ for model in ratios),
        *(model.fit(X, **over).energy_ for model in elastic),
        torchid.ParetoMixture(1, **where).fit(X, **over).dimensions_[0],
    ]
    sampled = [torchid.TwoNN(max_queries=250, **where).fit(X, **over).dimension_]
    sampled += [model.fit(X, **over).dimensions_[0] for model in mixtures]
    per_row = torchid.knn(X, 3, **where, **over).indices, mle.dimension_pw_
    return list(map(float, exact)), list(map(float, sampled)), [torch.as_tensor(x).cpu() for x in per_row]


def on_a_card(rank, group, X):
    from tests.simulated_gpu import DEVICE, simulating

    shard = [X[:180], X[:0], X[180:]][rank]
    with simulating():
        with pytest.raises(RuntimeError, match="NCCL can't send"):
            torchid.knn(shard, 3, process_group=group)
        return everything_over_ranks(shard if rank else torch.tensor(shard).to(DEVICE), DEVICE, group)


def test_ranks_send_only_what_nccl_takes(card, run_ranks):
    X = np.random.default_rng(0).normal(size=(300, 3))[np.r_[0:300, 0:10]]
    exact, sampled, per_row = everything_over_ranks(X, "cpu")
    found = list(zip(*run_ranks(on_a_card, 3, X), strict=True))
    np.testing.assert_allclose(found[0], [exact] * 3, rtol=1e-6)
    np.testing.assert_allclose(found[1], [sampled] * 3, rtol=0.1)
    torch.testing.assert_close([torch.cat(parts) for parts in zip(*found[2], strict=True)], per_row)


def test_the_gpu_benchmark_runs(card, device, monkeypatch, capsys):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "DEVICE", device)
    monkeypatch.setattr(gpu, "measure", functools.partial(gpu.measure, seconds=1e-9))
    monkeypatch.setattr(gpu, "sweep_rate", functools.partial(gpu.sweep_rate, seconds=1e-9))
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    for title, (job, _, *arguments) in gpu.JOBS.items():
        job(title, 1000, *arguments)
    assert [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines()] == list(gpu.JOBS)
