"""What follows the fit of a principal graph: lineages, fates, and the features that change along them."""

from torchid.elastic.trajectories.mixin import TrajectoryMixin
from torchid.elastic.trajectories.trends import Trends

__all__ = ["TrajectoryMixin", "Trends"]
