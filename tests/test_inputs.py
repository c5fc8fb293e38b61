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
