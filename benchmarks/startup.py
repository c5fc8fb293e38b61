"""What a new process waits for: imports and first calls. Run `python -m benchmarks.startup`."""

import subprocess
import sys

import numpy as np

from benchmarks.harness import duration

_RUNS = 2
_SCRIPT = """
import time, numpy as np
X = np.random.default_rng(0).standard_normal((2000, 20), np.float32)
times = [time.perf_counter()]
{imports}
for _ in range(2):
    times.append(time.perf_counter())
    {call}
print(*np.diff([*times, time.perf_counter()]))
"""
CALLS = {
    "`import torchid`": ("import torchid", "pass"),
    "`import torch`": ("import torch", "pass"),
    "`knn`": ("from torchid import knn", "knn(X, 10)"),
    "`estimate`": ("from torchid import estimate", "estimate(X)"),
    "`TwoNN`": ("from torchid import TwoNN", "TwoNN().fit(X)"),
    "scikit-dimension's `TwoNN`": ("from skdim.id import TwoNN", "TwoNN().fit(X)"),
    "`Hidalgo`": ("from torchid import Hidalgo", "Hidalgo().fit(X)"),
    "`ElasticMap`": ("from torchid import ElasticMap", "ElasticMap().fit_transform(X)"),
    "`PrincipalTree`": ("from torchid import PrincipalTree", "PrincipalTree().fit(X)"),
    "`DimensionLoss`": (
        "import torch; from torchid.nn import DimensionLoss",
        "DimensionLoss(3)(torch.tensor(X, requires_grad=True)).backward()",
    ),
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def main():
    print("| On 2,000 x 20 | Import | First call | Second call |\n|---|--:|--:|--:|")
    for name, (imports, call) in CALLS.items():
        runs = [python("-c", _SCRIPT.format(imports=imports, call=call)).split() for _ in range(_RUNS)]
        cells = [duration(best) for best in np.array(runs, float).min(0)]
        print(f"| {name} | {' | '.join(cells if call != 'pass' else [cells[0], '', ''])} |", flush=True)


if __name__ == "__main__":
    main()
