"""From simulated raw counts to lineages and the genes that change along them. Writes lineages.png."""

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse

import torchid

# Stem cells divide into two fates. Three sets of genes fall with time, or rise with one fate.
rng = np.random.default_rng(0)
time, fate = rng.uniform(size=(900, 1)), rng.choice(["neuron", "glia"], (900, 1))
kinds = np.repeat(["stem", "neuron", "glia", "other"], [40, 40, 40, 480])
onsets = rng.uniform(0.3, 0.7, len(kinds))
logs = rng.normal(size=len(kinds)) + 5 * (kinds == "stem") * (onsets - time).clip(0)
logs += 5 * (kinds == fate) * (time - onsets).clip(0)
shares = np.exp(logs) / np.exp(logs).sum(1, keepdims=True)
counts = scipy.sparse.csr_array(rng.poisson(shares * rng.lognormal(7, 0.5, (900, 1))))
types, genes = np.where(time < 0.4, "stem", fate).ravel(), [f"{kind}-{i}" for i, kind in enumerate(kinds)]

reduction = torchid.io.reduce_counts(counts)
X = reduction.transform(counts)
graph = torchid.PrincipalGraph().fit(X)
root = graph.roots(X, types == "stem")
trends = graph.trends(X, reduction.expression(counts), root, types, names=genes)
print(f"A {graph.shape_} with the lineages {', '.join(trends.lineages)}.")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
graph.plot(X, types, ax=left, root=root)
trends.plot(20, ax=right)
figure.savefig("lineages.png", dpi=90)
