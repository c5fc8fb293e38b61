"""Tools in the style of scanpy's, which write their results into an ``AnnData``, and their figures.

Results go under ``key_added``, with the settings in ``uns[key_added]["params"]``. With ``copy=True`` a tool
returns a changed copy, and otherwise nothing. Further keywords go to the estimator.
"""

from torchid.anndata.figures import plot_gene, plot_map, plot_metro, plot_tree, plot_trends
from torchid.anndata.tools import dimension, elastic_map, get_map, segments
from torchid.anndata.trajectories import fates, get_trends, pseudotime, trends
from torchid.anndata.trees import apply_tree, get_tree, set_tree, tree

__all__ = [
    "apply_tree",
    "dimension",
    "elastic_map",
    "fates",
    "get_map",
    "get_tree",
    "get_trends",
    "plot_gene",
    "plot_map",
    "plot_metro",
    "plot_tree",
    "plot_trends",
    "pseudotime",
    "segments",
    "set_tree",
    "tree",
    "trends",
]
