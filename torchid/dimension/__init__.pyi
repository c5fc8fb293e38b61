from torchid.dimension.angles import ESS as ESS, TLE as TLE
from torchid.dimension.binary import BID as BID
from torchid.dimension.correlation import CorrInt as CorrInt
from torchid.dimension.danco import DANCo as DANCo
from torchid.dimension.distances import (
    MADA as MADA,
    MLE as MLE,
    MOM as MOM,
    Binomial as Binomial,
    MiND_ML as MiND_ML,
)
from torchid.dimension.fisher import FisherS as FisherS
from torchid.dimension.graphs import PH as PH, KNNGraph as KNNGraph
from torchid.dimension.lattice import Lattice as Lattice
from torchid.dimension.local import pointwise as pointwise
from torchid.dimension.multiscale import Decimation as Decimation, Gride as Gride
from torchid.dimension.recommended import Estimate as Estimate, estimate as estimate
from torchid.dimension.scales import Scales as Scales
from torchid.dimension.spectra import (
    PCA as PCA,
    LocalPCA as LocalPCA,
    ParticipationRatio as ParticipationRatio,
)
from torchid.dimension.survey import ESTIMATE_K as ESTIMATE_K
from torchid.dimension.ties import TiesError as TiesError
from torchid.dimension.twonn import TwoNN as TwoNN
