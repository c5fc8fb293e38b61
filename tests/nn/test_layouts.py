"""Outputs whose axes are in any order, also where their sizes are all equal."""

from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import torchid


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def kept(model, batches, layer="1", **settings):
    return torchid.probe(model, batches, layer, estimator=len, n_splits=0, **settings)[layer].activations


@given(
    st.sampled_from(list(permutations(range(4)))), st.booleans(), st.booleans(), st.sampled_from([1, 4, 5])
)
def test_any_order_of_four_equal_axes(order, convolution, copied, batch_size):
    first, X = (nn.Conv2d(4, 4, 1) if convolution else nn.Linear(4, 4)), torch.randn(12, 4, 4, 4)
    model = nn.Sequential(
        first, Apply(lambda x: x.permute(order).contiguous().tanh() if copied else x.tanh().permute(order))
    )
    expected = first(X).tanh().mean((2, 3) if convolution else (1, 2))
    torch.testing.assert_close(kept(model, X, batch_size=batch_size), expected.detach())


FOLDS = {
    "windows": lambda x: x.unflatten(1, (2, 3)).flatten(0, 1),
    "windows, tokens first": lambda x: x.unflatten(1, (2, 3)).flatten(0, 1).transpose(0, 1),
    "tokens": lambda x: x.flatten(0, 1),
    "tokens, interleaved": lambda x: x.transpose(0, 1).reshape(-1, 6),
    "heads": lambda x: x.unflatten(2, (2, 3)).transpose(1, 2),
    "channels first": lambda x: x.mT.contiguous(),
}


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("batch_size", [1, 6])
def test_windows_or_tokens_that_are_folded_into_the_batch(fold, batch_size, device):
    model, X = nn.Sequential(nn.Linear(6, 6), Apply(FOLDS[fold])).to(device), torch.randn(15, 6, 6).to(device)
    with torch.inference_mode(batch_size == 1 and device.type == "cpu"):
        found = kept(model, X, pooling="mean", batch_size=batch_size)
    torch.testing.assert_close(found, model[0](X).mean(1).detach())


def test_batches_that_are_themselves_tokens_first():
    model, X = nn.Sequential(Apply(lambda x: x.cumsum(0)), nn.Linear(3, 7)), torch.randn(7, 21, 3)
    torch.testing.assert_close(kept(model, X.split(7, 1), pooling="last"), model(X)[-1].detach())


def test_batches_of_row_numbers_reach_forward_as_they_are():
    model, X = nn.Sequential(nn.Linear(3, 5), nn.Tanh()), torch.randn(20, 4, 3)
    listed = kept(
        model,
        [list(range(9)), list(range(9, 20))],
        pooling="mean",
        forward=lambda model, rows: model(X[rows]),
    )
    sliced = kept(
        model, [(0, 9), (9, 20)], pooling="mean", forward=lambda model, ends: model(X[slice(*ends)])
    )
    torch.testing.assert_close([listed, sliced], [model(X).mean(1).detach()] * 2)


def test_a_function_gets_the_output_as_it_is():
    model, X = nn.Sequential(nn.Linear(3, 5), Apply(lambda x: x.transpose(0, 1))), torch.randn(20, 4, 3)
    torch.testing.assert_close(kept(model, X, pooling=lambda h: h.amax(0)), model(X).amax(0).detach())


def test_what_cannot_be_told_is_refused_until_the_layout_is_named():
    model, X = nn.Sequential(nn.Linear(3, 5), Apply(lambda x: x.transpose(0, 1))), torch.randn(20, 4, 3)
    expected = model(X).mean(0).detach()

    def opaque(size, **settings):
        batches = [SimpleNamespace(x=part) for part in X.split(size)]
        return kept(model, batches, pooling="mean", forward=lambda model, batch: model(batch.x), **settings)

    with pytest.raises(ValueError, match="layout="):
        opaque(4)
    for found in (opaque(5), opaque(4, layout="tbc"), opaque(4, layout={"1": "tbc"})):
        torch.testing.assert_close(found, expected)

    unweighted, images = nn.Sequential(nn.Identity(), nn.Tanh()), torch.randn(20, 3, 4, 5)
    with pytest.raises(ValueError, match=r"features.*layout="):
        kept(unweighted, images)
    torch.testing.assert_close(kept(unweighted, images, layout="bhwc"), images.tanh().mean((1, 2)))


@pytest.mark.parametrize(
    "function", [lambda x: x[x[..., 0] > 0], lambda x: x.mean(0), lambda x: x[:, 0] @ x[:, 0].T]
)
def test_rows_that_do_not_go_by_input_are_refused(function):
    model = nn.Sequential(nn.Linear(3, 5), Apply(function))
    with pytest.warns(UserWarning, match="no axis"):
        profile = torchid.probe(model, torch.randn(60, 9, 3), ["0", "1"], batch_size=20, estimator=len)
    assert list(profile.dimensions) == ["0"]


def test_the_trials_leave_no_state_and_send_no_index_out_of_range():
    class Graph(nn.Linear):
        state = None

        def forward(self, x, edges=None):
            assert edges is None or seen.append(len(x)) is None
            self.state = x if self.state is None else self.state + x
            return super().forward(self.state)

    seen, X = [], torch.randn(30, 3)
    for batch in ({"x": X}, {"x": X, "edges": torch.randint(30, (2, 50))}):
        model = Graph(3, 4)
        torch.testing.assert_close(kept(model, [batch], "output"), nn.Linear.forward(model, X).detach())
    assert seen == [30]
