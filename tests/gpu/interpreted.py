"""The fused scan against brute force. Triton's interpreter must be chosen before Triton is imported."""

import math

import numpy as np
import torch

from torchid.neighbors.fused.scan import fused_scan
from torchid.neighbors.fused.trial import try_out

rng = np.random.default_rng(0)
for n_clouds, n_rows, n_columns, width, count in [
    (1, 130, 1100, 40, 5),
    (2, 3, 4999, 8, 9),
    (1, 1, 65, 72, 2),
]:
    queries = torch.tensor(rng.random((n_clouds, n_rows, width))).half()
    # A slice of a longer table, with infinitely far rows, as the scanner passes it.
    table = torch.tensor(rng.random((n_clouds, n_columns + 64, width))).half()[:, 64:]
    table[:, ::7, 0], queries[..., 0] = math.inf, 1
    truth = queries.double() @ table.double().mT
    scores, columns = fused_scan(queries, table, count, None)
    torch.testing.assert_close(scores.double(), truth.topk(count, largest=False).values, rtol=1e-6, atol=0)
    torch.testing.assert_close(scores.double(), truth.gather(-1, columns), rtol=1e-6, atol=0)
    assert (columns.sort(-1).values.diff() > 0).all()

assert try_out(fused_scan, torch.device("cpu"), (5, 700, 8)).startswith("it is slower")
