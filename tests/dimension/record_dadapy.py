"""Records DADApy's answers in dadapy.json. DADApy needs NumPy 1, so run this in an environment of its own."""

import json
from pathlib import Path

import numpy as np


def inputs():
    rng = np.random.RandomState(0)
    flips = rng.rand(600, 60) < 0.3
    return {
        "gaussian": rng.randn(1500, 4),
        "box": rng.rand(1000, 3),
        "lattice": rng.randint(0, 12, (1500, 4)),
        "chain": 2 * (flips.cumsum(1) % 2) - 1,
    }


def record():
    import dadapy
    from dadapy.hamming import BID, Hamming
    from dadapy.id_discrete import IdDiscrete

    data = inputs()
    smooth = dadapy.IdEstimation(data["gaussian"], maxk=64)
    smooth.rng = np.random.default_rng(0)
    lattice = IdDiscrete(data["lattice"], condensed=True)
    lattice.compute_distances(metric="manhattan", period=12, d_max=30)
    spins = Hamming(coordinates=data["chain"])
    spins.compute_distances()
    spins.D_histogram(compute_flag=1, save=False)
    binary = BID(spins, alphamin=0, alphamax=0.5, delta=5e-3, Nsteps=200_000, export_results=0, L=60)
    binary.computeBID()
    return {
        "fit": smooth.compute_id_2NN()[0],
        "mle": smooth.compute_id_2NN(algorithm="ml")[0],
        "bayes": smooth.compute_id_2NN_wprior(2, 5)[0],
        "gride": smooth.return_id_scaling_gride(64)[0].tolist(),
        "decimation": [smooth.compute_id_2NN("ml", data_fraction=1 / f, n_iter=200)[0] for f in (2, 4, 8)],
        "binomial": smooth.compute_id_binomial_k(20, 0.6, bayes=False)[0],
        "periodic": dadapy.IdEstimation(data["box"], period=1.0).compute_id_2NN()[0],
        "lattice": lattice.compute_id_binomial_lk(5, 2, method="mle", plot=False)[0],
        "binary": [binary.d0, binary.d1],
    }


if __name__ == "__main__":
    Path(__file__).with_name("dadapy.json").write_text(json.dumps(record(), indent=1) + "\n")
