import numpy as np
import pandas as pd
import pytest
import torch

import torchid
from torchid.inputs import Output, as_labels, as_points, check_count, check_number
from torchid.memory import chunks

X = np.arange(12).reshape(4, 3)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (X, torch.float64),
        (X.astype(np.uint8), torch.float32),
        (X.astype(np.uint64), torch.float64),
        (X.astype(np.float16), torch.float32),
        (X.astype(object), torch.float64),
        (torch.tensor(X).bfloat16(), torch.float32),
        (torch.tensor(X).float().to_sparse(), torch.float32),
        (pd.DataFrame(X).astype({0: "Int64", 1: "float32"}), torch.float64),
    ],
)
def test_every_kind_of_input_keeps_its_values(data, dtype, device):
    points = as_points(data, device=device)
    assert (points.dtype, points.device, points.tolist()) == (dtype, device, X.tolist())


@pytest.mark.parametrize(
    "data", [np.ma.masked_equal(X, 7), pd.DataFrame(X).astype("Int64").replace(7, pd.NA)]
)
def test_masked_and_missing_cells_are_gaps(data):
    with pytest.raises(ValueError, match="NaN at row 2, column 1"):
        as_points(data)
    assert as_points(data, allow_nan=True).isnan().nonzero().tolist() == [[2, 1]]


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rare_dtypes_are_searched_under_a_mask(dtype, metric):
    points, mask = torch.tensor([[1.0, 1], [7, 7], [2, 3], [4, 1], [6, 7]]), [True, False, True, True, True]
    found, expected = (torchid.knn(rows, 2, metric, mask=mask) for rows in (points.to(dtype), points))
    assert torch.equal(found.indices, expected.indices)


def test_a_column_of_durations_is_named():
    with pytest.raises(ValueError, match="not numeric: 'wait'"):
        as_points(pd.DataFrame({"x": [1.0], "wait": pd.to_timedelta([1], "s")}))


@pytest.mark.parametrize("call", [lambda X: torchid.knn(X, 1), lambda X: torchid.PrincipalTree().fit(X)])
def test_an_anndata_is_sent_to_its_tools(call):
    with pytest.raises(TypeError, match=r"torchid\.anndata"):
        call(pytest.importorskip("anndata").AnnData(X.astype(float)))


class OnMps(torch.Tensor):
    """Claims to lie on Apple's GPU, and does nothing there."""

    device = torch.device("mps")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_mps_tensors_are_computed_on_the_cpu_and_returned_without_float64(monkeypatch):
    points, sent, to = torch.tensor(X).as_subclass(OnMps), [], torch.Tensor.to

    def recorded(tensor, *args, **kwargs):
        return sent.append(tensor.dtype) or tensor if args == (OnMps.device,) else to(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", recorded)
    assert torchid.knn(points, 1, device="mps").indices.tolist() == [[1], [0], [1], [2]]
    assert sent[:2] == [torch.float32, torch.int64]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["16C", "2C", None, "4C"], ["2C", "4C", "16C"]),
        ([-1.5, 10, 2, -20], [-20, -1.5, 2, 10]),
        (
            pd.Categorical(["late", "early", "mid", "mid"], ["early", "unseen", "mid", "late"], ordered=True),
            ["early", "mid", "late"],
        ),
    ],
)
def test_classes_come_in_natural_or_stated_order(labels, classes):
    found, codes = as_labels(labels, 4, torch.device("cpu"))
    assert found == classes
    assert [None if code < 0 else found[code] for code in codes] == list(labels)


def test_a_text_column_is_named():
    with pytest.raises(ValueError, match="not numeric: 'name'"):
        as_points(pd.DataFrame({"x": [1.0], "name": ["a"]}))


def test_finite_values_whose_sum_overflows_pass():
    assert as_points(np.full((9, 9), 3e38, np.float32)).isfinite().all()


def test_results_follow_the_input(device):
    result = torch.ones(2, device=device)
    assert isinstance(Output.like(X)(result), np.ndarray)
    assert isinstance(Output.like(X.tolist())(result.double().sum()), float)
    assert Output.like(torch.tensor(X))(result).device.type == "cpu"
    assert Output.like(torchid.knn(torch.tensor(X, device=device), 1))(result).device == device


def test_labels_may_be_text_with_gaps():
    classes, codes = as_labels(["b", None, "a", "b"], 4, torch.device("cpu"))
    assert (classes, codes.tolist()) == (["a", "b"], [1, -1, 0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_count(2.0, "k"), "k must be an integer"),
        (lambda: check_count(True, "k"), "k must be an integer"),
        (lambda: check_number(np.nan, "bend"), r"bend must lie in \(0, inf\)"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_chunks_cover_the_rows_within_the_budget(device):
    with torchid.memory_budget(2**16):
        parts = chunks(1000, 100, device)
    assert [row for part in parts for row in range(1000)[part]] == list(range(1000))
    assert max(part.stop - part.start for part in parts) * 100 <= 2**16
    assert len(chunks(1000, 100, device)) == 1
