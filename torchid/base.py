"""What every estimator shares of scikit-learn's contract."""

import inspect
import re
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from torchid.distributed import Group, check_ranks_agree
from torchid.inputs import ArrayLike
from torchid.state import Storable


class Estimator(BaseEstimator, Storable):
    """A scikit-learn estimator that takes tensors without turning them into arrays.

    Attributes
    ----------
    n_features_in_ : int
        The number of features that `fit` saw.
    feature_names_in_ : ndarray of str
        Their names, if it saw a data frame.
    """

    n_features_in_: int
    _saved: ClassVar[str] = "n_features_in_ feature_names_in_"
    """The fitted attributes that this class adds to the saved state of its bases."""

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        for base in cls.__bases__:
            if issubclass(base, Estimator) and cls.__doc__:
                cls.__doc__ = _with_entries_of(base, cls.__doc__)

    def _state(self) -> dict[str, Any]:
        names = (name for kind in type(self).__mro__ for name in vars(kind).get("_saved", "").split())
        return self.get_params(deep=False) | {name: vars(self)[name] for name in names if name in vars(self)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        # Starting from the defaults gives a setting that is newer than the file its default value.
        estimator = cls()
        estimator.__dict__ |= state
        return estimator

    def _check_features(self, X: ArrayLike, points: Tensor, *, reset: bool) -> None:
        """Record the features of ``X`` in ``fit`` (``reset``), or check them against the fitted ones."""
        if reset and not hasattr(X, "columns"):
            # scikit-learn would take as long over this as a small fit does.
            self.n_features_in_ = points.shape[-1]
            self.__dict__.pop("feature_names_in_", None)
            return
        named = X if hasattr(X, "columns") else np.empty((1, points.shape[-1]))
        validate_data(self, named, reset=reset, skip_check_array=True)

    def _check_ranks(self, group: Group) -> None:
        """Refuse, on every rank, estimators that differ in more than what is each rank's own."""
        if group is not None:
            own = dict.fromkeys(("device", "progress", "random_state"))
            check_ranks_agree(
                {"the estimator": type(self).__name__} | self.get_params(deep=False) | own, group
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _with_entries_of(base: type, docstring: str) -> str:
    """Add the parameters and attributes that ``base`` documents, so that `help` shows them all."""
    (summary, own), (_, inherited) = _sections(docstring), _sections(base.__doc__ or "")
    shared = {}
    for title in ("Parameters", "Attributes"):
        entries: dict[str, str] = {}
        for entry in re.findall(
            r"^\S.*(?:\n+ .*)*", f"{own.pop(title, '')}\n{inherited.get(title, '')}", re.M
        ):
            entries.setdefault(entry.split()[0], entry)
        shared[title] = "\n".join(entries.values())
    sections = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in (shared | own).items() if text)
    return "\n\n".join([summary, *sections])


def _sections(docstring: str) -> tuple[str, dict[str, str]]:
    summary, *rest = re.split(r"\n\n(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring))
    return summary, dict(zip(rest[::2], rest[1::2], strict=True))
