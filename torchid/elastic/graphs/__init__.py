"""Principal graphs: elastic curves, circles and trees grown by topological grammars."""

from torchid.elastic.graphs.estimators import PrincipalCircle, PrincipalCurve, PrincipalGraph, PrincipalTree
from torchid.elastic.graphs.fitted import Ensemble
from torchid.elastic.graphs.grammar import (
    NEW,
    AddNode,
    BisectEdge,
    ContractEdge,
    Detour,
    Graph,
    RemoveLeaf,
    ReverseEnd,
    ReverseStretch,
    Rewrites,
    SlideEdge,
    tree_grammar,
)

__all__ = [
    "NEW",
    "AddNode",
    "BisectEdge",
    "ContractEdge",
    "Detour",
    "Ensemble",
    "Graph",
    "PrincipalCircle",
    "PrincipalCurve",
    "PrincipalGraph",
    "PrincipalTree",
    "RemoveLeaf",
    "ReverseEnd",
    "ReverseStretch",
    "Rewrites",
    "SlideEdge",
    "tree_grammar",
]
