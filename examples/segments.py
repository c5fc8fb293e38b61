"""Five Gaussians that differ in dimension, and 4 against 5: ``python examples/segments.py [PNG]``."""

import sys

import matplotlib.pyplot as plt

import torchid
from torchid.plot.mixture import plot_dimensions, plot_traces

figure, axes = plt.subplots(2, 3, figsize=(16, 9), layout="constrained")
for (dimensions, offset), row in zip([((1, 2, 4, 5, 9), 1.0), ((4, 5), 2.0)], axes, strict=True):
    X, truth = torchid.datasets.gaussian_mixture(1000, dimensions, offset=offset, random_state=0)
    model = torchid.Hidalgo(random_state=0).fit(X)
    alone = torchid.ParetoMixture(len(dimensions), random_state=0).fit(X)
    print(f"Dimensions {dimensions}: found {model.dimensions_.numpy().round(2)}")
    print(f"  labels right: {(model.labels_ == truth).double().mean():.1%}")
    print(f"  without the neighbour term: {(alone.labels_ == truth).double().mean():.1%}")
    model.plot(ax=row[0])
    plot_dimensions(model, row[1])
    plot_traces(model, row[2])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "segments.png", dpi=100)
