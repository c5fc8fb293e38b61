from . import ratios as ratios
from .auto.api import Estimate as Estimate, estimate as estimate
from .auto.measurement import ESTIMATE_K as ESTIMATE_K
from .base import DimensionEstimator as DimensionEstimator, NeighborEstimator as NeighborEstimator
from .estimators.angles import ESS as ESS, TLE as TLE
from .estimators.binary import BID as BID
from .estimators.correlation import CorrInt as CorrInt
from .estimators.danco import DANCo as DANCo
from .estimators.distances import (
    MADA as MADA,
    MLE as MLE,
    MOM as MOM,
    Binomial as Binomial,
    MiND_ML as MiND_ML,
)
from .estimators.fisher import FisherS as FisherS
from .estimators.graphs import PH as PH, KNNGraph as KNNGraph
from .estimators.lattice import Lattice as Lattice
from .estimators.multiscale import Decimation as Decimation, Gride as Gride
from .estimators.spectra import (
    PCA as PCA,
    LocalPCA as LocalPCA,
    ParticipationRatio as ParticipationRatio,
)
from .estimators.twonn import TwoNN as TwoNN
from .intervals import gamma_interval as gamma_interval, pooled_design as pooled_design
from .local import pointwise as pointwise
from .reference import Reference as Reference
from .scales import Scales as Scales
from .ties import TIE as TIE, TiesError as TiesError, check_ties as check_ties
