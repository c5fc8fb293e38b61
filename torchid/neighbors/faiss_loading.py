"""Loading FAISS without harm to the other libraries of a process."""

import functools
import importlib.util
import sys
from contextlib import suppress
from typing import Any


@functools.cache
def load_faiss() -> Any:
    """The module, imported once scikit-learn has listed the thread pools that it limits.

    If that list holds FAISS's OpenBLAS, scikit-learn 1.10 stops limiting SciPy's. Its own searches then take
    longer, and print a warning for each block.
    """
    importlib.import_module("scipy.linalg")
    with suppress(ImportError):
        from sklearn.utils.parallel import _get_threadpool_controller

        _get_threadpool_controller()
    return importlib.import_module("faiss")


@functools.cache
def faiss_is_safe() -> bool:
    """Whether FAISS may be used unasked.

    On macOS and Windows its wheel and torch's can load two OpenMP runtimes, which ends the process.
    """
    with suppress(ImportError):
        return bool(sys.platform == "linux" and importlib.util.find_spec("faiss") and load_faiss())
    return False
