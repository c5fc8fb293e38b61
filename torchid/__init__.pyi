from . import (
    anndata as anndata,
    datasets as datasets,
    dimension as dimension,
    elastic as elastic,
    io as io,
    metrics as metrics,
    mixture as mixture,
    neighbors as neighbors,
    nn as nn,
    plot as plot,
)
from .dimension import (
    BID as BID,
    ESS as ESS,
    MADA as MADA,
    MLE as MLE,
    MOM as MOM,
    PCA as PCA,
    PH as PH,
    TLE as TLE,
    Binomial as Binomial,
    CorrInt as CorrInt,
    DANCo as DANCo,
    Decimation as Decimation,
    FisherS as FisherS,
    Gride as Gride,
    KNNGraph as KNNGraph,
    Lattice as Lattice,
    LocalPCA as LocalPCA,
    MiND_ML as MiND_ML,
    ParticipationRatio as ParticipationRatio,
    TwoNN as TwoNN,
    estimate as estimate,
    pointwise as pointwise,
)
from .elastic.graphs import (
    PrincipalCircle as PrincipalCircle,
    PrincipalCurve as PrincipalCurve,
    PrincipalGraph as PrincipalGraph,
    PrincipalTree as PrincipalTree,
)
from .elastic.maps import ElasticMap as ElasticMap, PrincipalPoints as PrincipalPoints
from .memory import memory_budget as memory_budget
from .mixture import BNPHidalgo as BNPHidalgo, Hidalgo as Hidalgo, ParetoMixture as ParetoMixture
from .neighbors import Neighbors as Neighbors, knn as knn
from .nn import probe as probe
from .storage import load as load, save as save

__version__: str
