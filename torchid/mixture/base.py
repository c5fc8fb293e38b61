"""What the mixture estimators share: reading the data, and using a fit for new points and for classes."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.base import Estimator
from torchid.dimension.ratios import ratio_statistic
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, Output, as_labels, as_tensor, check_points
from torchid.mixture.data import Data, read_data
from torchid.mixture.saving import reference_state, restore_reference
from torchid.sampling import Seed

# A new row this much nearer to one fitted point than to the next is that point.
_COPY = 1e-3


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureEstimator(Estimator):
    """A mixture of Pareto laws on the ratios of neighbour distances.

    Args:
        metric: as in `torchid.knn`; with ``"precomputed"``, ``X`` is a distance matrix.
        period: the sides of a periodic box.
        device: where to compute; by default, where the data is.
        random_state: makes a fit repeatable on one device.

    Attributes:
        labels_: ``(rows,)`` each row's segment. Segments are numbered by rising dimension.
        probabilities_: ``(rows, segments)``.
        dimension_pw_: ``(rows,)`` each row's dimension.
        n_components_: the number of segments.
        dimensions_, weights_: ``(segments,)`` their dimensions, and their shares of the distinct points.
        n_duplicates_: the number of rows that were merged into another, whose results they share.
        converged_, n_iter_: whether the fit converged, and its sweeps or iterations.
    """

    metric: str = "euclidean"
    period: Any = None
    device: Device = None
    random_state: Seed = None

    _saved = (
        "labels_ probabilities_ dimension_pw_ n_components_ dimensions_ weights_ n_duplicates_ "
        "converged_ n_iter_ scores_"
    )

    def _read(self, X: ArrayLike, n_ratios: int | None, q: int, group: Group) -> Data:
        name = type(self).__name__
        data, source = read_data(X, n_ratios, q, self.metric, self.period, self.device, group, name)
        # A rank may have no rows, and scikit-learn counts features on a row.
        self._check_features(X, source if len(source) else source.new_zeros(1, source.shape[1]), reset=True)
        return data

    def _publish(
        self, X: ArrayLike, data: Data, probabilities: Tensor, per_point: dict[str, Tensor], **others: Any
    ) -> None:
        """Set the fitted attributes in the kind of ``X``, with ``per_point`` results spread over its rows."""
        self._data, self._probabilities, self._output = data, probabilities, Output.like(X)
        per_point = {"probabilities": probabilities, "labels": probabilities.max(1).indices} | per_point
        results = {name: values[data.inverse] for name, values in per_point.items()} | others
        results |= {"n_components": probabilities.shape[1], "n_duplicates": data.n_duplicates}
        for name, result in results.items():
            setattr(self, f"{name}_", self._output(result))

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"reference": reference_state(self._data, self._probabilities)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        reference = restore_reference(state.pop("reference"), state["n_duplicates_"])
        mixture = super()._from_state(state)
        (mixture._data, mixture._probabilities), mixture._output = reference, Output.like(state["labels_"])
        return mixture

    def _fitted(self, name: str) -> Tensor:
        """A fitted attribute as a tensor on the device of the fit."""
        check_is_fitted(self, "labels_")
        return as_tensor(getattr(self, name)).to(self._probabilities.device)

    def _log_prior(self, lengths: Tensor, indices: Tensor) -> tuple[Tensor, float]:
        """Of new points' ``(rows, segments)`` labels given their neighbours; and their ratios' weight."""
        raise NotImplementedError

    def _classify(self, X: ArrayLike, group: Group) -> Tensor:
        dimensions, data = self._fitted("dimensions_"), self._data
        points = check_points(X, group=group)
        if len(points):
            self._check_features(X, points, reset=False)
        lengths, indices = data.query(points.detach(), group)
        log_prior, weight = self._log_prior(lengths, indices)
        statistics = ratio_statistic(lengths[:, : data.n_ratios + 1])[:, None]
        probabilities = (
            log_prior + weight * (data.n_ratios * dimensions.log() - dimensions * statistics)
        ).softmax(1)
        copies, nearest = lengths[:, 0] <= _COPY * lengths[:, 1], indices[:, 0]
        return self._probabilities[nearest].where(copies[:, None], probabilities.to(self._probabilities))

    def predict(self, X: ArrayLike, *, process_group: Group = None) -> Any:
        """``(rows,)`` segments of new rows, from their neighbours among the fitted points.

        A fitted row gets its own label back. If precomputed, ``X`` holds distances to the fitted rows.
        After a fit over a ``process_group``, every rank calls this with that group and its own new rows.
        """
        return Output.like(X)(self._classify(X, process_group).max(1).indices)

    def predict_proba(self, X: ArrayLike, *, process_group: Group = None) -> Any:
        """``(rows, segments)`` probabilities of new rows: see `predict`."""
        return Output.like(X)(self._classify(X, process_group))

    def fit_predict(self, X: ArrayLike, y: None = None, **settings: Any) -> Any:
        """Fit, and return ``labels_``."""
        return self.fit(X, **settings).labels_

    def dimension_by_class(self, labels: ArrayLike) -> Any:
        """A data frame with a row for each of the classes in ``(rows,)`` ``labels``.

        Its columns are the class's size, the mean, median and standard deviation of ``dimension_pw_`` in it,
        and its share in each segment. Rows without a label are left out.
        """
        import pandas as pd

        dimensions, segments = self._fitted("dimension_pw_").cpu(), self._fitted("labels_").cpu()
        classes, codes = as_labels(labels, len(dimensions), dimensions.device)
        index = pd.Categorical.from_codes(codes.numpy(), classes)
        table = (
            pd.Series(dimensions.numpy())
            .groupby(index, observed=False)
            .agg(["size", "mean", "median", "std"])
        )
        for segment in range(self._probabilities.shape[1]):
            inside = pd.Series((segments == segment).numpy())
            table[f"segment {segment}"] = inside.groupby(index, observed=False).mean()
        return table.set_axis(pd.Index(classes, name="class"))

    def plot(self, X: ArrayLike | None = None, ax: Any = None) -> Any:
        """The segments on a projection: see `torchid.plot.mixture.plot_segments`."""
        from torchid.plot.mixture import plot_segments

        return plot_segments(self, X, ax)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        # scikit-learn's checks read these tags of whatever has a predict_proba.
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags
