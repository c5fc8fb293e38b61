"""Elastic maps: grids of springs as screens for data."""

from torchid.elastic.maps.elastic_map import ElasticMap
from torchid.elastic.maps.lattices import Lattice, custom_lattice, make_lattice

__all__ = ["ElasticMap", "Lattice", "custom_lattice", "make_lattice"]
