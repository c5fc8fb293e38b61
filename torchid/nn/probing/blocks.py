"""Which modules of a network to probe."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

type Selector = str | re.Pattern[str] | type | nn.Module

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These only look up, rescale or reshape.
_PLUMBING = re.compile("Dropout|Identity|Flatten|Unflatten|Embedding|Norm|Pad|Loss")
# A list of this name holds parts of one block that run side by side.
_PARALLEL = re.compile("expert|head|branch|lora")


def choose_layers(model: nn.Module, layers: Selector | Iterable[Selector] | None) -> dict[str, nn.Module]:
    """The chosen modules by name. The model itself is called "output"."""
    named = {name or "output": module for name, module in model.named_modules()}
    if layers is None:
        chosen = set(_default(model))
    else:
        selectors = [layers] if isinstance(layers, str | re.Pattern | type | nn.Module) else list(layers)
        chosen = {named[name] for selector in selectors for name in matches(selector, named)}
        if not chosen:
            raise ValueError("layers is empty; None picks the layers automatically.")
    found = {name: module for name, module in named.items() if module in chosen}
    if scripted := [name for name, module in found.items() if isinstance(module, torch.jit.ScriptModule)]:
        raise ValueError(
            f"{scripted[0]!r} is TorchScript, which runs no hooks. Probe the module that it was scripted or "
            "traced from."
        )
    return found


def matches(selector: Selector, named: dict[str, nn.Module]) -> list[str]:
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

    def is_stack(module: nn.Module) -> bool:
        """Whether it only runs other blocks in turn, as an encoder or a stage does."""
        children = dict(module.named_children())
        for name, child in children.items():
            members = list(child.children())
            if isinstance(child, _CONTAINERS) and not _PARALLEL.search(name) and all(map(recurs, members)):
                alone, alike = len(children) == 1, len(set(map(type, members))) == 1
                if (alone and (alike or isinstance(child, nn.Sequential))) or (
                    alike and _is_deep(members[0])
                ):
                    return True
        return False

    def blocks(module: nn.Module, in_stack: bool = False) -> Iterator[nn.Module]:
        for child in module.children():
            stack = recurs(child) and is_stack(child)
            if recurs(child) and not stack and not in_stack:
                yield child
            elif not _is_leaf(child) and (isinstance(child, _CONTAINERS) or not in_stack):
                yield from blocks(child, stack)

    def leaves(module: nn.Module) -> list[nn.Module]:
        if not _is_leaf(module):
            return [leaf for child in module.children() for leaf in leaves(child)]
        return [] if _PLUMBING.search(type(module).__name__) or isinstance(module, _CONTAINERS) else [module]

    return list(blocks(model)) or leaves(model) or [model]


def _is_deep(module: nn.Module) -> bool:
    """Whether it is more than one operation with its normalisation."""
    return sum(parameter.ndim > 1 for parameter in module.parameters()) > 1


def _is_leaf(module: nn.Module) -> bool:
    opaque = isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule)
    return opaque or is_parametrized(module) or not [*module.children()]
