"""Branches, support and pseudotime on a simulated trajectory: ``python examples/trajectory.py [PNG]``."""

import sys

import matplotlib.pyplot as plt
from scipy.stats import spearmanr

import torchid
from torchid.plot.graphs import accuracy_complexity, along_pseudotime, graph_on_pca

X, fate, time = (values.numpy() for values in torchid.datasets.branching_tree(3000, 20, random_state=0))
tree = torchid.PrincipalTree("auto").fit(X)
support = tree.bootstrap(X, n_graphs=20).support
tree = tree.extend_leaves(X)

# In real data the root is the node nearest to cells that are known to be early.
root = tree.nearest_node(X[time.argmin()][None])[0]
print(f"{len(tree.branches_)} branches, with support {support}")
print(f"Rank correlation of pseudotime and true time: {spearmanr(tree.pseudotime(X, root), time)[0]:.3f}")

figure, axes = plt.subplots(2, 2, figsize=(13, 9), layout="constrained")
graph_on_pca(tree, X, fate, axes[0, 0])
tree.plot(X, fate, axes[0, 1])
accuracy_complexity(tree, axes[1, 0])
along_pseudotime(tree, X, 0, root, axes[1, 1])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "trajectory.png", dpi=120)
