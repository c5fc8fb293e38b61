"""Lineages, fates and trends of a simulated trajectory: ``python examples/trajectory.py [PNG]``."""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import spearmanr

import torchid
from torchid.plot.graphs import along_pseudotime, graph_on_embedding

X, branch, time = (values.numpy() for values in torchid.datasets.branching_tree(2000, 20, random_state=0))
kind = np.array(["stem", "progenitor", "muscle", "neuron", "glia"])[branch]
graph = torchid.PrincipalGraph().fit(X)
root = graph.roots(X, kind == "stem")
print(f"A {graph.shape_} of {len(graph.branches_)} branches, with support {graph.support_}")
print(f"Rank correlation of pseudotime and true time: {spearmanr(graph.pseudotime(X, root), time)[0]:.3f}")

fate = next(iter(graph.lineages(root, X, kind)))
trends = graph.trends(X, X, root, kind)
print(trends.table.head().round(3).to_string())

figure, axes = plt.subplots(2, 2, figsize=(13, 9), layout="constrained")
graph.plot(X, kind, axes[0, 0], root=root)
graph_on_embedding(graph, X, X[:, :2], graph.fate_probabilities(X, root)[:, 0], axes[0, 1])
axes[0, 1].set_title(f"probability of {fate}")
along_pseudotime(graph, X, 0, root, axes[1, 0])
trends.plot(ax=axes[1, 1])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "trajectory.png", dpi=120)
