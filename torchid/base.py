"""What every estimator shares of scikit-learn's contract."""

from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from torchid.distributed import Group, agree
from torchid.inputs import ArrayLike


class Estimator(BaseEstimator):
    """A scikit-learn estimator that takes tensors without turning them into arrays."""

    n_features_in_: int

    def _check_features(self, X: ArrayLike, points: Tensor, *, reset: bool) -> None:
        """Record the features of ``X`` in ``fit`` (``reset``), or check them against the fitted ones."""
        if reset and not hasattr(X, "columns"):
            # scikit-learn would take as long over this as a small fit does.
            self.n_features_in_ = points.shape[-1]
            self.__dict__.pop("feature_names_in_", None)
            return
        one_row = points[(0,) * (points.ndim - 2)][:1]
        validate_data(self, X if hasattr(X, "columns") else one_row, reset=reset, skip_check_array=True)

    def _check_ranks(self, group: Group) -> None:
        """Refuse, on every rank, estimators that differ in more than what is each rank's own."""
        if group is not None:
            own = dict.fromkeys(("device", "progress", "random_state"))
            agree({"the estimator": type(self).__name__} | self.get_params(deep=False) | own, group)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
