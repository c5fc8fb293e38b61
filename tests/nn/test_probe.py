import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchid
from tests.nn.helpers import Block, Reader, alone, flat, padded, texts
from torchid.nn.probing import api as probing
from torchid.nn.probing.blocks import choose_layers


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, X):
        self.X = X

    def __iter__(self):
        return iter(self.X)


FORMS = {
    "float64 array": lambda X, y: X.double().numpy(),
    "split": lambda X, y: X.split(25),
    "tuple": lambda X, y: (X, y),
    "data set": lambda X, y: TensorDataset(X, y),
    "loader": lambda X, y: DataLoader(TensorDataset(X, y), 7),
    "loader without length": lambda X, y: DataLoader(Stream(X), 7),
    "named dict": lambda X, y: {"input": X, "labels": y},
    "other dicts": lambda X, y: ({"image": part, "label": y[: len(part)]} for part in X.split(30)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_reaches_the_model(form, clouds, device):
    model, X = nn.Linear(8, 5), flat(100, 3)
    expected = model(X).detach()
    assert list(torchid.probe(model.to(device), FORMS[form](X, torch.arange(100) % 2)).dimensions) == [
        "output"
    ]
    torch.testing.assert_close(clouds[0], expected)


def test_several_inputs_and_a_forward_of_ones_own(clouds):
    model, a, b = nn.Bilinear(8, 8, 4), flat(80, 2), flat(80, 2)
    torchid.probe(model, DataLoader(TensorDataset(a[:1].expand(80, -1), b, torch.zeros(80)), 16))
    torchid.probe(
        model, [["first", "half"], ["second"]], forward=lambda m, batch: m(a[len(batch) - 1 :: 2], b[:40])
    )
    torch.testing.assert_close(clouds[0], model(a[:1].expand(80, -1), b).detach())
    torch.testing.assert_close(clouds[1], model(torch.cat([a[1::2], a[::2]]), b[:40].repeat(2, 1)).detach())


def test_layers_are_chosen_by_structure_name_pattern_or_type():
    model = Reader()
    for layers in [None, "blocks.*", Block, re.compile(r"blocks\.\d"), ["blocks.1", model.blocks[0]]]:
        assert list(choose_layers(model, layers)) == ["blocks.0", "blocks.1"]
    assert list(choose_layers(model, "*.net")) == ["blocks.0.net", "blocks.1.net"]
    with pytest.raises(ValueError, match=r"No module matches 'h\.0'.*blocks\.0"):
        choose_layers(model, "h.0")

    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(Block(2))

    assert list(choose_layers(nn.Sequential(Stage(), Stage()), None)) == ["0.layers.0", "1.layers.0"]


def test_in_place_activations_and_modules_called_twice(clouds):
    relu, linear, X = nn.LeakyReLU(0.5, inplace=True), nn.Linear(8, 8), flat(100, 3)
    before = X.clone()
    assert list(torchid.probe(nn.Sequential(relu, linear, relu), X).dimensions) == ["0", "1", "0#2"]
    assert torch.equal(X, before)
    middle = linear(relu(before)).detach()
    torch.testing.assert_close(clouds[1:], [middle, relu(middle.clone())])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("skip", [0, 2])
def test_poolings_equal_those_of_unpadded_texts(side, skip, clouds, device):
    model, rows = Reader(), texts()
    states = alone(model, rows)
    poolings = {
        "auto": lambda h: h[max(1, skip) :].mean(0),
        "mean": lambda h: h[skip:].mean(0),
        "first": lambda h: h[skip],
        "last": lambda h: h[-1],
        (lambda h, mask: (h * mask[..., None]).sum(1)): lambda h: h.sum(0),
    }
    profile = torchid.probe(
        model.to(device), padded(rows, 32, side), "output", pooling=poolings, skip_tokens=skip
    )
    assert list(profile.results) == ["auto", "mean", "first", "last", "lambda"]
    expected = [torch.stack([pool(h) for h in states]) for pool in poolings.values()]
    torch.testing.assert_close(clouds, expected, rtol=1e-4, atol=1e-4)


def test_left_padding_that_reaches_the_model_is_pooled_away(clouds):
    model, rows = Reader(), texts()
    nn.init.zeros_(model.places.weight)

    def forward(model, batch):
        return model(batch["input_ids"], batch["attention_mask"])

    torchid.probe(
        model,
        padded(rows, 32, "left"),
        "output",
        pooling=["first", "last", "tokens"],
        skip_tokens=1,
        forward=forward,
    )
    states = alone(model, rows)
    expected = [torch.stack([h[place] for h in states]) for place in (1, -1)]
    torch.testing.assert_close(clouds[:2], expected, rtol=1e-4, atol=1e-4)
    tokens = torch.cat([h[1:] for h in states])
    torch.testing.assert_close(clouds[2].sort(0).values, tokens.sort(0).values, rtol=1e-4, atol=1e-4)


def test_a_mask_in_a_tuple_is_not_taken_for_labels_or_a_batch(clouds):
    model, rows = Reader(), texts()
    ids = next(padded(rows, len(rows), "left"))["input_ids"]
    torchid.probe(model, (ids, (ids > 0).long()), "output", pooling="last")
    torch.testing.assert_close(clouds[0], torch.stack([h[-1] for h in alone(model, rows)]))


@pytest.mark.parametrize(("conv", "shape"), [(nn.Conv1d, (9,)), (nn.Conv2d, (5, 4))])
def test_feature_maps_pool_over_space(conv, shape, clouds):
    model, X = conv(2, 6, 3), torch.randn(60, 2, *shape)
    torchid.probe(model, X, pooling=["auto", "flatten"])
    maps = model(X).detach()
    torch.testing.assert_close(clouds, [maps.flatten(2).mean(2), maps.flatten(1)])


def test_tokens_first_and_packed_sequences(clouds):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6)

        def forward(self, x, lengths):
            return self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    model, X, lengths = Packed(), torch.randn(60, 7, 4), torch.randint(2, 8, (60,))
    torchid.probe(model, [(X, lengths)], pooling="last")
    torchid.probe(model.gru, X.transpose(0, 1).split(20, 1), pooling="last")
    torch.testing.assert_close(
        clouds, [model(X, lengths).detach(), model.gru(X.transpose(0, 1))[0][-1].detach()]
    )


@pytest.mark.parametrize("pooling", ["auto", "tokens"])
def test_batch_size_order_and_repeats_change_nothing(pooling, device):
    model, rows = Reader().to(device), texts(300)
    runs = [padded(rows, 300), padded(rows[::-1], 7, "left"), padded(rows + rows[:200], 33)]
    first, *others = (torchid.probe(model, run, pooling=pooling, max_points=150) for run in runs)
    assert len(first["blocks.0"].inputs) == 150
    for other in others:
        assert other.dimensions == pytest.approx(first.dimensions, rel=1e-3)
        assert other["blocks.1"].interval == pytest.approx(first["blocks.1"].interval, rel=1e-3)


def test_repeats_merge_even_when_bfloat16_sets_them_apart(device):
    class Rounding(nn.Linear):
        def forward(self, input):
            return super().forward(input) * (1 + 0.01 * torch.randn(len(input), 8, device=device)).bfloat16()

    X = flat(400, 6)
    result = torchid.probe(Rounding(8, 8).to(device, torch.bfloat16), torch.cat([X, X]))["output"]
    assert result.n_points == 400
    assert result.dimension == pytest.approx(6, rel=0.2)


def test_the_memory_budget_holds_however_many_batches_arrive(monkeypatch):
    held, budget = [], 2**20

    class Watched(probing.Recorder):
        def start(self, *args):
            parts = [part for stream in self.streams.values() for part in stream.reservoir.parts]
            held.append(sum(column.untyped_storage().nbytes() for part in parts for column in part))
            super().start(*args)

    monkeypatch.setattr(probing, "Recorder", Watched)
    model = nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 128))
    with torchid.memory_budget(budget):
        profile = torchid.probe(model, (torch.randn(100, 3) for _ in range(100)))
        with pytest.raises(MemoryError, match="would need"):
            torchid.probe(nn.Linear(3, 10_000), torch.randn(100, 3))
    assert budget / 4 < max(held) <= budget / 2
    assert profile["0"].inputs.tolist() == profile["1"].inputs.tolist()
    assert profile["0"].inputs.mean() == pytest.approx(5000, rel=0.1)
    assert "Sampled" in profile["1"].notes[-1]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.frozen = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(1))
        self.cached = 1

    def forward(self, x):
        self.calls += 1
        self.cache, self.cached = torch.ones(len(x)), len(x)
        return self.frozen(self.norm(self.linear(x)))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails):
    model, X = Stateful(), flat(100, 3)
    model.frozen.eval()
    pending = model(X).square().sum()
    before, state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            torchid.probe(model, [X[:50], X[:, :5]])
    else:
        torchid.probe(model, DataLoader(X, 30, shuffle=True))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model.cached == 100
    assert not any(module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    pending.backward()


def test_a_compiled_model():
    model, X = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), flat(100, 3)
    compiled = torch.compile(model, backend="eager")
    compiled(X)
    assert torchid.probe(compiled, [X]).dimensions == torchid.probe(model, [X]).dimensions


def test_a_layer_without_an_estimate_is_reported_and_spares_the_rest():
    model = nn.Sequential(nn.Linear(8, 8), nn.Threshold(100, 0))
    model[0].unused = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="No estimate for 2"):
        profile = torchid.probe(model, flat(100, 3), ["0", "1", "0.unused"])
    assert list(profile.dimensions) == ["0"]
    assert "distinct" in profile.skipped["1", "auto"]
    assert "never called" in profile.skipped["0.unused", "auto"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, X: torchid.probe(model, []), "no batches"),
        (lambda model, X: torchid.probe(model, list(X)), "single input"),
        (lambda model, X: torchid.probe(model, X / 0), "NaN|inf"),
        (lambda model, X: torchid.probe(model, X, pooling="max"), "pooling must be one of"),
        (lambda model, X: torchid.probe(model, X, pooling="sequence"), "no tokens"),
        (lambda model, X: torchid.probe(model, X, by_class=True), "one label per input"),
        (lambda model, X: torchid.probe(model, (X, X[:5, 0])), "differ in length"),
        (
            lambda model, X: torchid.probe(model, [X.view(-1, 2, 8), X.view(-1, 4, 8)], pooling="flatten"),
            "width",
        ),
        (lambda model, X: torchid.probe(nn.LazyLinear(3), X), "lazy"),
        (lambda model, X: torchid.probe(model, X, layout="tc"), "letter for each axis"),
        (lambda model, X: torchid.probe(model, X, metric="precomputed"), "are points"),
        (lambda model, X: torchid.probe(model, X, estimator=[]), "estimator is empty"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(nn.Linear(8, 4), flat(100, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_on_its_nested_path(clouds):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    X, lengths = torch.randn(60, 7, 8), torch.randint(2, 8, (60,))
    torchid.probe(
        model, {"src": X, "src_key_padding_mask": torch.arange(7) >= lengths[:, None]}, pooling="mean"
    )
    expected = [model.eval()(x[None, :n]).mean(1).detach() for x, n in zip(X, lengths, strict=True)]
    torch.testing.assert_close(clouds[1], torch.cat(expected))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_and_left_in_training_mode(clouds):
    scripted, X = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), flat(100, 3)
    with pytest.raises(ValueError, match="TorchScript"):
        torchid.probe(scripted, X)
    torchid.probe(nn.Sequential(scripted, nn.Identity()), X, "1")
    torch.testing.assert_close(clouds[0], scripted(X).detach())
    assert all(module.training for module in scripted.modules())


def test_lists_of_token_ids_are_padded_and_masked(clouds):
    model, rows = Reader(), texts()
    lists = [row.tolist() for row in rows]
    for data in (lists, {"input_ids": lists}, [lists[:50], lists[50:]]):
        torchid.probe(model, data, "output", pooling="mean")
    expected = torch.stack([h.mean(0) for h in alone(model, rows)])
    torch.testing.assert_close(clouds, [expected] * 3, rtol=1e-4, atol=1e-4)


def test_a_mask_is_found_when_forward_tokenizes(clouds):
    model, rows = Reader(), texts()
    names = [str(number) for number in range(len(rows))]

    def forward(model, batch):
        tokens = next(padded([rows[int(name)] for name in batch], len(batch)))
        return model(tokens["input_ids"], tokens["attention_mask"])

    torchid.probe(model, [names[:11], names[11:]], "output", pooling="last", forward=forward)
    torch.testing.assert_close(clouds[0], torch.stack([h[-1] for h in alone(model, rows)]))


def test_the_samples_of_a_device_without_float64_move_to_the_cpu(device, monkeypatch):
    monkeypatch.setattr("torchid.nn.profiles.reservoir._WITHOUT_FLOAT64", (device.type,))
    model, rows = Reader().to(device), texts(40)
    profile = torchid.probe(model, padded(rows, 16), "output", pooling=["last", "sequence"], n_splits=0)
    assert profile["output"].activations.is_cpu
    torch.testing.assert_close(
        profile["output"].activations, torch.stack([h[-1] for h in alone(model.cpu(), rows)])
    )


def probe_sharded(rank, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, X = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), flat(100, 3)
    expected = torchid.probe(model, X).dimensions
    fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    if rank == 0:
        with pytest.raises(ValueError, match="sharded=True"):
            torchid.probe(model, X)
    return torchid.probe(model, X, sharded=True).dimensions, expected


def test_a_sharded_model_is_refused_unless_every_rank_probes(run_ranks):
    for found, expected in run_ranks(probe_sharded, 2):
        assert found == pytest.approx(expected)
