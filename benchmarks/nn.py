"""The layers beside plain torch and scikit-dimension. benchmarks/probe.py times the probe."""

from functools import partial

import numpy as np

from benchmarks.harness import Job, close


def manifold(n_points, n_features, dimension):
    from torchid.datasets import random_manifold

    return random_manifold(n_points, dimension, n_features, random_state=0).numpy()


def clouds(n_clouds):
    return manifold(n_clouds * 256, 128, 8).reshape(n_clouds, 256, 128)


def our_dimensions(X, k):
    import torch

    from torchid.nn import IntrinsicDimension

    return IntrinsicDimension(k)(torch.from_numpy(X)).numpy()


def looped_mle(X, k):
    from skdim.id import MLE

    return np.array([MLE().fit(cloud, n_neighbors=k).dimension_ for cloud in X])


def looped_twonn(X):
    from skdim.id import TwoNN

    return np.array([TwoNN().fit(cloud).dimension_ for cloud in X])


def same_mean(X, ours, theirs):
    """TWO-NN's line fit is another estimator of the same ratios."""
    return (
        f"means {ours.mean():.2f} and {theirs.mean():.2f}"
        if close(0.05)(X, ours.mean(), theirs.mean())
        else False
    )


def our_gradient(X, k):
    import torch

    from torchid.nn import DimensionLoss

    Z = torch.from_numpy(X).requires_grad_()
    DimensionLoss(3, k=k)(Z).backward()
    return Z.grad.numpy()


def cdist_gradient(X, k):
    import torch

    Z = torch.from_numpy(X).requires_grad_()
    r = torch.cdist(Z, Z).topk(k + 1, largest=False).values[:, 1:]
    (3 * (r[:, -1:] / r[:, :-1]).log().mean()).log().square().backward()
    return Z.grad.numpy()


def same_gradient(X, ours, theirs):
    """cdist's rounding swaps a few nearly tied neighbours."""
    return bool(np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(ours))


def loss_job(n_points, n_features, k):
    return Job(
        f"Loss and its gradient, {n_points:,} x {n_features}, k = {k}",
        partial(manifold, n_points, n_features, 16),
        partial(our_gradient, k=k),
        {"cdist + topk": partial(cdist_gradient, k=k)},
        same_gradient,
    )


JOBS = [
    Job(
        "256 clouds of 256 x 128, k = 20",
        partial(clouds, 256),
        partial(our_dimensions, k=20),
        {"scikit-dimension MLE": partial(looped_mle, k=20)},
        warm_up=partial(clouds, 4),
    ),
    Job(
        "256 clouds of 256 x 128, k = 2",
        partial(clouds, 256),
        partial(our_dimensions, k=2),
        {"scikit-dimension TwoNN": looped_twonn},
        same_mean,
        warm_up=partial(clouds, 4),
    ),
    loss_job(256, 64, 10),
    loss_job(2048, 512, 20),
    loss_job(8192, 128, 10),
]
