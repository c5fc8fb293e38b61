"""The expected values of a row's missing features, given its others."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchid.elastic.assignment import closeness, widen
from torchid.elastic.locator import Locator
from torchid.elastic.projection import interpolate


class Imputer:
    """Nodes as a mixture of Gaussians that share a variance for each feature.

    The mixture's mean would jump from node to node where one is certain, so it is moved by that certainty
    towards the projection on the mesh, which is found with each feature in units of its noise.
    """

    def __init__(
        self, nodes: Tensor, vertices: Tensor, faces: Sequence[np.ndarray], masses: Tensor, variances: Tensor
    ) -> None:
        self.centre, self.precision = nodes[0], variances.rsqrt().nan_to_num(posinf=0.0)
        self.nodes, self.vertices, self.log_masses = nodes - self.centre, vertices - self.centre, masses.log()
        self.locator = Locator(self.vertices * self.precision, faces)

    def __call__(self, points: Tensor) -> Tensor:
        """``(points, features)`` expectations, for rows with NaN in their gaps."""
        whitened = (points.to(self.nodes) - self.centre) * self.precision
        corners, weights, _ = self.locator(whitened)
        scores = closeness(widen(whitened, missing=True), self.nodes * self.precision).mT
        posterior = (scores / 2 + self.log_masses).softmax(1)
        certainty, likeliest = posterior.max(1)
        towards = interpolate(self.vertices, corners, weights) - self.nodes[likeliest]
        return self.centre + posterior @ self.nodes + certainty[:, None] * towards
