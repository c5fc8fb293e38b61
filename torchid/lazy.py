"""Packages whose names load on first use, so that nobody waits for a library that the job doesn't need."""

import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import lazy_loader

# Threads that enter one library's circular imports by different doors deadlock, so first uses take turns.
_FIRST_USE = threading.RLock()


def exports(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's ``__getattr__``, ``__dir__`` and ``__all__``, from the imports in its ``__init__.pyi``."""
    load, _, names = lazy_loader.attach_stub(package, file)

    def load_in_turn(name: str) -> Any:
        with nullcontext() if _inside_own_import() else _FIRST_USE:
            return load(name)

    return load_in_turn, names.copy, names


def _inside_own_import() -> bool:
    """Whether this thread is importing one of our modules, for which the lock's holder may be waiting."""
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("torchid.")
        for frame, _ in traceback.walk_stack(None)
    )
