"""Each dimension estimator's whole fit against its peer's, on smooth random manifolds of dimension 8.

DADApy needs NumPy 1: set TORCHID_DADAPY to the Python of an environment that has it.
"""

import functools
import os
import pickle
import subprocess

import numpy as np

from benchmarks.harness import Job, close

SIZES = [(2500, 20), (20_000, 100)]
SKDIM, DADAPY = "scikit-dimension", "DADApy"

# It answers (expression, array) requests, so that only the first, untimed one pays for the imports.
_WORKER = """
import os, pickle, sys
import numpy as np
answers, sys.stdout = os.fdopen(os.dup(1), "wb"), open(os.devnull, "w")
from dadapy import IdDiscrete, IdEstimation
from dadapy.hamming import BID, Hamming
while sys.stdin.buffer.peek(1):
    code, raw, dtype, shape = pickle.load(sys.stdin.buffer)
    X = np.frombuffer(raw, dtype).reshape(shape).copy()
    exec(code)
    pickle.dump(float(answer), answers)
    answers.flush()
"""


def manifold(n, n_features):
    from torchid import datasets

    return datasets.random_manifold(n, 8, n_features, random_state=0).numpy()


def ours(name, *args, **settings):
    def run(X):
        from torchid import dimension

        return getattr(dimension, name)(*args, **settings).fit(X).dimension_

    return run


def skdim(name, fit=None, **settings):
    def run(X):
        import skdim

        return getattr(skdim.id, name)(**settings).fit(X, **fit or {}).dimension_

    return {SKDIM: run}


def skdim_patches(name, method, n_patches):
    """The peer's loop over the first few neighbourhoods. Its search for the others' is left out."""

    def run(X):
        import skdim
        from sklearn.neighbors import NearestNeighbors

        patches = NearestNeighbors(n_neighbors=101).fit(X).kneighbors(X[:n_patches], return_distance=False)
        fit = getattr(getattr(skdim.id, name)(), method)
        return np.array([fit(X[rows[1:]]).dimension_ for rows in patches])

    return {SKDIM: run}


def our_patches(name):
    def run(X):
        from torchid import dimension

        if name == "TwoNN":
            return dimension.pointwise(dimension.TwoNN(), X)
        return getattr(dimension, name)().fit(X).dimension_pw_

    return run


@functools.cache
def _worker():
    if "TORCHID_DADAPY" not in os.environ:
        raise ImportError("TORCHID_DADAPY is not set")
    command = [os.environ["TORCHID_DADAPY"], "-W", "ignore", "-c", _WORKER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def dadapy(code):
    def run(X):
        pickle.dump((code, X.tobytes(), X.dtype.str, X.shape), _worker().stdin)
        _worker().stdin.flush()
        return pickle.load(_worker().stdout)

    return {DADAPY: run}


def both(data, mine, theirs):
    """For estimators that differ on purpose."""
    return f"{float(mine):.2f} and {float(theirs):.2f}"


def same_patches(data, mine, theirs):
    return bool(np.isclose(mine[: len(theirs)], theirs, rtol=1e-3).mean() > 0.99)


def estimate(X):
    import torchid

    return torchid.estimate(X).dimension


def jobs(n, n_features):
    data, small = functools.partial(manifold, n, n_features), n < 10_000

    def job(name, mine, peers, **settings):
        return Job(f"{name}, {n:,} x {n_features}", data, mine, peers, **settings)

    yield job("estimate", estimate, {})
    yield job("MLE", ours("MLE"), skdim("MLE"))
    yield job("Gride to rank 64", ours("Gride"), skdim("GRIDE", multiscale=True))
    yield job("MOM", ours("MOM"), skdim("MOM"))
    yield job("MiND_ML", ours("MiND_ML"), skdim("MiND_ML"), agree=close(1e-3))
    yield job("CorrInt", ours("CorrInt"), skdim("CorrInt"), agree=close(1e-3))
    yield job("TLE", ours("TLE"), skdim("TLE"), agree=close(1e-3))
    yield job("PCA", ours("PCA"), skdim("lPCA"))
    yield job("FisherS", ours("FisherS"), skdim("FisherS"), agree=close(1e-3))
    yield job("DANCo", ours("DANCo"), skdim("DANCo", ver="DANCoFit" if small else "MIND_MLk"), agree=both)
    for name, peer, method, count in [
        ("ESS", "ESS", "fit_once", 30),
        ("LocalPCA", "lPCA", "fit", 300),
        ("TwoNN", "TwoNN", "fit", 300),
    ]:
        peers = skdim_patches(peer, method, count)
        yield job(
            f"{name} per point",
            our_patches(name),
            peers,
            agree=same_patches,
            work={SKDIM: count / n},
        )
    # On 20,000 points these peers hold several dense matrices of 3.2 GB.
    yield job("MADA", ours("MADA"), skdim("MADA") if small else {})
    yield job("KNNGraph", ours("KNNGraph"), skdim("KNN", random_state=0) if small else {}, agree=both)
    peers = skdim("PH", nsteps=2, subsamples=1, random_state=0) if small else {}
    yield job("PH, 32 subsamples", ours("PH"), peers, agree=both, work={SKDIM: 2 / 32})
    peers = dadapy("answer = IdEstimation(X, maxk=21).compute_id_binomial_k(20, 0.8, bayes=False)[0]")
    yield job("Binomial", ours("Binomial", 20, 0.8), peers)
    peers = dadapy("answer = IdEstimation(X, maxk=3).return_id_scaling_2NN(len(X) // 17, 'ml')[0][0]")
    yield job("Decimation to 1/16", ours("Decimation"), peers, agree=close(1e-3))


def discrete_jobs(n, n_features):
    def integers():
        return np.random.default_rng(0).integers(10, size=(n, 5))

    def spins():
        return 2 * ((np.random.default_rng(0).random((n, n_features)) < 0.3).cumsum(1) % 2) - 1

    lattice = """data = IdDiscrete(X, condensed=True); data.compute_distances(d_max=50)
answer = data.compute_id_binomial_lk(4, 2, method="mle", plot=False)[0]"""
    binary = """data = Hamming(coordinates=X); data.compute_distances()
data.D_histogram(compute_flag=1, save=False)
fit = BID(data, alphamax=0.5, delta=5e-3, Nsteps=20_000, export_results=0, L=X.shape[1]); fit.computeBID()
answer = fit.d0"""
    yield Job(f"Lattice, {n:,} x 5", integers, ours("Lattice", 4, 2, max_queries=n), dadapy(lattice))
    yield Job(
        f"BID, {n:,} x {n_features}", spins, ours("BID"), dadapy(binary) if n < 10_000 else {}, agree=both
    )


JOBS = [job for size in SIZES for suite in (jobs, discrete_jobs) for job in suite(*size)]
