"""Estimators of one intrinsic dimension for a whole cloud, or for each of its points."""

from torchid.dimension.angles import ESS, TLE
from torchid.dimension.base import TiesError
from torchid.dimension.binary import BID
from torchid.dimension.correlation import CorrInt
from torchid.dimension.danco import DANCo
from torchid.dimension.distances import MADA, MLE, MOM, Binomial, MiND_ML
from torchid.dimension.fisher import FisherS
from torchid.dimension.graphs import PH, KNNGraph
from torchid.dimension.lattice import Lattice
from torchid.dimension.pointwise import pointwise
from torchid.dimension.recommended import ESTIMATE_K, Estimate, estimate
from torchid.dimension.scales import Decimation, Gride, Scales
from torchid.dimension.spectra import PCA, LocalPCA, ParticipationRatio
from torchid.dimension.twonn import TwoNN

__all__ = [
    "BID",
    "ESS",
    "ESTIMATE_K",
    "MADA",
    "MLE",
    "MOM",
    "PCA",
    "PH",
    "TLE",
    "Binomial",
    "CorrInt",
    "DANCo",
    "Decimation",
    "Estimate",
    "FisherS",
    "Gride",
    "KNNGraph",
    "Lattice",
    "LocalPCA",
    "MiND_ML",
    "ParticipationRatio",
    "Scales",
    "TiesError",
    "TwoNN",
    "estimate",
    "pointwise",
]
