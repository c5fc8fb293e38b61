"""Tools in the style of scanpy's, which write their results into an ``AnnData``.

All take ``use_rep``: a key of ``obsm`` or ``layers``, or ``"X"``. By default it is ``"X_pca"`` where that
exists, and else ``"X"``. Results go under ``key_added``, with the settings in ``uns[key_added]["params"]``.
With ``copy=True`` a tool returns a changed copy, and otherwise nothing. Further keywords go to the estimator.
"""

from torchid.anndata.tools import dimension, elastic_map, pseudotime, segments, tree

__all__ = ["dimension", "elastic_map", "pseudotime", "segments", "tree"]
