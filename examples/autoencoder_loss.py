"""What `DimensionLoss` does to an autoencoder of the digits: ``python examples/autoencoder_loss.py [SEEDS]``.

Prints the dimension of the codes in a training batch and on held-out digits, raw and whitened, beside an
unregularised run and a true bottleneck. Each figure is the mean over that many seeds, by default one.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from torchid.nn import DimensionAccumulator, DimensionLoss, IntrinsicDimension

SEEDS, STEPS, BATCH = range(int(sys.argv[1]) if len(sys.argv) > 1 else 1), 1000, 256
RUNS = {"16 units, no loss": (16, 0.0), "16 units, target 3": (16, 0.02), "3 units, no loss": (3, 0.0)}

digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
train, held_out = train_test_split(digits, test_size=0.4, random_state=0)


def run(width, weight, seed):
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, width))
    decoder = nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    regularizer = DimensionLoss(target=3)
    for _ in range(STEPS):
        batch = train[torch.randperm(len(train))[:BATCH]]
        codes = encoder(batch)
        loss = (decoder(codes) - batch).square().mean()
        if weight:
            loss = loss + weight * regularizer(codes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        accumulator, new_codes = DimensionAccumulator(whiten=True), encoder(held_out)
        accumulator.update(new_codes)
        result = accumulator.compute()
        return {
            "training batch": float(IntrinsicDimension()(codes)),
            "held-out batch": float(IntrinsicDimension()(new_codes[:BATCH])),
            "held-out estimate": result.dimension,
            "whitened estimate": float(result.whitened.dimension),
            "held-out error": float((decoder(new_codes) - held_out).square().mean()),
            "spectrum": torch.linalg.svdvals(new_codes - new_codes.mean(0)),
        }


figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(3, 2), layout="constrained")
means = {}
for name, settings in RUNS.items():
    results = pd.DataFrame([run(*settings, seed) for seed in SEEDS])
    spectrum = torch.stack([values / values[0] for values in results.pop("spectrum")]).mean(0).numpy()
    right.semilogy(range(1, len(spectrum) + 1), spectrum, "o-")
    means[name] = results.mean()
table = pd.DataFrame(means)
print(table.T.round(3).to_string())
table.drop("held-out error").plot.bar(ax=left, rot=0, ylabel="dimension of the codes")
right.set(xlabel="principal component of the held-out codes", ylabel="spread, relative to the first")
figure.savefig("autoencoder_loss.png", dpi=150)
