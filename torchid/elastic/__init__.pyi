from . import graphs as graphs, maps as maps, trajectories as trajectories
from .checks import check_indices as check_indices
from .data import ScaledData as ScaledData
from .energy import Springs as Springs, elastic_energy as elastic_energy, make_springs as make_springs
from .graphs.structure import Skeleton as Skeleton
from .locator import Locator as Locator
from .projection import interpolate as interpolate
from .summary import principal_scores as principal_scores
