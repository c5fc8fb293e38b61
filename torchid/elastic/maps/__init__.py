"""Elastic maps: grids of springs as screens for data."""

from torchid.elastic.maps import colorings
from torchid.elastic.maps.colorings import Coloring
from torchid.elastic.maps.elastic_map import ElasticMap
from torchid.elastic.maps.lattices import Lattice, custom_lattice, make_lattice
from torchid.elastic.maps.points import PrincipalPoints

__all__ = [
    "Coloring",
    "ElasticMap",
    "Lattice",
    "PrincipalPoints",
    "colorings",
    "custom_lattice",
    "make_lattice",
]
