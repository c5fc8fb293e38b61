"""Which modules of a network to probe."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

Selector: TypeAlias = str | re.Pattern[str] | type | nn.Module

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These only look up, rescale or reshape.
_PLUMBING = re.compile("Dropout|Identity|Flatten|Unflatten|Embedding|Norm|Pad|Loss")


def choose_layers(model: nn.Module, layers: Selector | Iterable[Selector] | None) -> dict[str, nn.Module]:
    """The chosen modules by name. The model itself is called "output"."""
    named = {name or "output": module for name, module in model.named_modules()}
    if layers is None:
        chosen = set(_default(model))
    else:
        selectors = [layers] if isinstance(layers, str | re.Pattern | type | nn.Module) else list(layers)
        chosen = {named[name] for selector in selectors for name in _matches(selector, named)}
        if not chosen:
            raise ValueError("layers is empty; None picks the layers automatically.")
    return {name: module for name, module in named.items() if module in chosen}


def _matches(selector: Selector, named: dict[str, nn.Module]) -> list[str]:
    if isinstance(selector, str):
        hits = {selector} if selector in named else set(fnmatch.filter(list(named)[1:], selector))
        # "blocks.*" means the blocks, not everything inside them.
        names = [name for name in hits if not any(name.startswith(f"{outer}.") for outer in hits)]
    elif isinstance(selector, re.Pattern):
        names = [name for name in named if selector.fullmatch(name)]
    elif isinstance(selector, type):
        names = [name for name, module in named.items() if isinstance(module, selector)]
    else:
        names = [name for name, module in named.items() if module is selector]
    if not names:
        shallow = sorted(named, key=lambda name: name.count("."))[:20]
        raise ValueError(f"No module matches {selector!r}. The model's names include {', '.join(shallow)}.")
    return names


def _default(model: nn.Module) -> list[nn.Module]:
    """The outermost blocks that recur, such as a transformer's; without any, the single operations."""
    counts = Counter(type(module) for _, module in model.named_modules(remove_duplicate=False))

    def recurs(module: nn.Module) -> bool:
        return not _is_leaf(module) and not isinstance(module, _CONTAINERS) and counts[type(module)] > 1

    def blocks(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            inner = list(child.children())
            wraps_one = len(inner) == 1 and isinstance(inner[0], _CONTAINERS)
            is_stage = wraps_one and all(map(recurs, inner[0].children()))
            if recurs(child) and not is_stage:
                yield child
            elif not _is_leaf(child):
                yield from blocks(child)

    def leaves(module: nn.Module) -> list[nn.Module]:
        if not _is_leaf(module):
            return [leaf for child in module.children() for leaf in leaves(child)]
        return [] if _PLUMBING.search(type(module).__name__) or isinstance(module, _CONTAINERS) else [module]

    return list(blocks(model)) or leaves(model) or [model]


def _is_leaf(module: nn.Module) -> bool:
    return is_parametrized(module) or isinstance(module, nn.MultiheadAttention) or not [*module.children()]
