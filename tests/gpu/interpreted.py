"""The fused scan against brute force. Triton's interpreter must be chosen before Triton is imported."""

import math
from functools import partial

import numpy as np
import torch

import torchid
from torchid.neighbors import Space, index
from torchid.neighbors.backends import chain
from torchid.neighbors.backends.tiles import Tiles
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

# The whole search, with the fused scan as its only back end.
X = torch.tensor(rng.normal(size=(200, 12)), dtype=torch.float32)
fused = chain.Backend(
    "fused", partial(Tiles, dtype=torch.float16, scan=fused_scan, space=Space()), lambda k: 4
)
index.backend_chain = lambda *job, **settings: [fused]
truth = torch.cdist(X[:20].double() + 0.1, X.double()).topk(3, largest=False)
assert torch.equal(torchid.knn(X, 3, queries=X[:20] + 0.1).indices, truth.indices)

assert try_out(fused_scan, torch.device("cpu"), (5, 700, 8)).startswith("it is slower")
