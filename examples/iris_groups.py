"""Iris by the Dirichlet-process mixture: ``python examples/iris_groups.py [PNG]``.

The groups follow the species, but 150 flowers are too few to show that their dimensions differ.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import torchid
from torchid.plot.mixture import plot_coclustering, plot_traces

iris = load_iris()
species = iris.target_names[iris.target]
model = torchid.BNPHidalgo(random_state=0).fit(iris.data)

print(pd.crosstab(species, model.partition_, rownames=["species"], colnames=["group"]))
print(f"Adjusted Rand index: {adjusted_rand_score(species, model.partition_):.2f}")
print(f"Dimensions of the groups: {model.group_dimensions_.round(2)}")
print(f"{model.n_components_} segment(s), of dimension {model.dimensions_.round(2)}")

figure, axes = plt.subplots(1, 3, figsize=(16, 4.5), layout="constrained")
plot_coclustering(model, range(150), axes[0])
model.plot(ax=axes[1])
plot_traces(model, axes[2], name="concentration")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "iris_groups.png", dpi=100)
