"""How well graphs find the data's shape: ``python -m benchmarks.shapes_accuracy [PART...]``.

The parts are ``tuned`` and ``held_out`` for the simulations, and ``cells`` and ``peers`` for public data in
TORCHID_DATA.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import dijkstra
from scipy.stats import spearmanr
from sklearn.neighbors import kneighbors_graph

from benchmarks.trajectory_shapes import FAMILIES, HELD_OUT, TURN, settings, simulate
from torchid import PrincipalGraph

FIRST_SHARE = 0.02


def order(graph, X, time, is_cycle=False):
    """Spearman's correlation of the true time with pseudotime from the earliest rows, or with the phase."""
    known = np.isfinite(time)
    if not known.any():
        return np.nan
    if is_cycle and graph.shape_ == "cycle":
        turns = [np.exp(1j * (sign * graph.phase(X) - TURN * time)) for sign in (1, -1)]
        return max(spearmanr(TURN * time + np.angle(turn / turn.mean()), time)[0] for turn in turns)
    root = graph.roots(X, known & (time <= np.nanquantile(time, FIRST_SHARE)))
    return spearmanr(graph.pseudotime(X, root)[known].clip(max=1e300), time[known])[0]


def simulations(families, seed):
    rows = []
    for setting in settings(families, 8, seed):
        sample = simulate(*setting)
        graph = PrincipalGraph().fit(sample.X)
        right = (graph.shape_, len(graph.leaves_)) == (sample.shape, sample.n_ends)
        rows.append((*setting[:4], right, order(graph, sample.X, sample.time, sample.shape == "cycle")))
    table = pd.DataFrame(rows, columns=["family", "rows", "features", "noise", "right", "Spearman"])
    print(
        table[~table.right].round(2), table.groupby("rows")[["right", "Spearman"]].mean().round(3), sep="\n"
    )
    print(f"{table.right.sum()} of {len(table)} right; mean Spearman {table.Spearman.mean():.3f}")


def tuned():
    simulations(FAMILIES, 100)


def held_out():
    simulations(HELD_OUT, 101)


def cells(n_drops=5):
    rows = {}
    with np.load(Path(os.environ["TORCHID_DATA"], "trajectories.npz")) as sets:
        for name in sorted({key.split("/")[0] for key in sets}):
            X, graph = sets[f"{name}/X"], PrincipalGraph().fit(sets[f"{name}/X"])
            kept = [np.random.default_rng(100 + seed).random(len(X)) > 0.1 for seed in range(n_drops)]
            same = [len(PrincipalGraph().fit(X[mask]).leaves_) == len(graph.leaves_) for mask in kept]
            ends = int(sets[f"{name}/leaves"]), len(graph.leaves_)
            rows[name] = (
                graph.shape_,
                *ends,
                abs(np.subtract(*ends)),
                order(graph, X, sets[f"{name}/time"]),
                np.mean(same),
            )
    table = pd.DataFrame.from_dict(
        rows, "index", columns=["shape", "ends", "found", "error", "Spearman", "steady"]
    )
    print(table.round(2), table[["error", "Spearman", "steady"]].mean().round(3), sep="\n")


def peers():
    """Spearman with known time of two graph-free pseudotimes, from the most central of the earliest rows."""
    import scanpy

    rows = {}
    with np.load(Path(os.environ["TORCHID_DATA"], "trajectories.npz")) as sets:
        for name in sorted({key.split("/")[0] for key in sets}):
            X, time = sets[f"{name}/X"].astype(float), sets[f"{name}/time"]
            early = np.flatnonzero(time <= np.nanquantile(time, 0.02))
            root = early[np.linalg.norm(X[early] - X[early].mean(0), axis=1).argmin()]
            cells = scanpy.AnnData(X, uns={"iroot": root})
            scanpy.pp.neighbors(cells, use_rep="X", method="gauss", transformer="sklearn")
            scanpy.tl.diffmap(cells)
            scanpy.tl.dpt(cells)
            path = dijkstra(kneighbors_graph(X, 15, mode="distance"), directed=False, indices=root)
            found = {"DPT": cells.obs["dpt_pseudotime"].to_numpy(), "shortest path": path}
            rows[name] = {peer: spearmanr(x, time, nan_policy="omit")[0] for peer, x in found.items()}
    table = pd.DataFrame(rows).T
    print(table.round(2), table.mean().round(3), sep="\n")


if __name__ == "__main__":
    for part in (tuned, held_out, cells, peers):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
