"""What the mixture estimators share: reading the data, and using a fit for new points and for classes."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchid.base import Estimator
from torchid.distributed import Group
from torchid.inputs import ArrayLike, Device, Output, as_labels, as_tensor, check_points
from torchid.mixture.data import Data, read_data, scaled_statistic
from torchid.mixture.local import local_dimensions
from torchid.mixture.saving import reference_state, restore_reference
from torchid.neighbors import count_copies
from torchid.sampling import Seed


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureEstimator(Estimator):
    """A mixture of Pareto laws on the ratios of neighbour distances.

    Parameters
    ----------
    metric : str, default="euclidean"
        As in `torchid.knn`. With ``"precomputed"``, ``X`` is a distance matrix.
    period : float or array-like of shape (features,), optional
        The sides of a periodic box, such as ``2 * pi`` for angles.
    merge_repeats : bool, default=True
        Find the rows that are not independent (near-copies, repeated measurements, frames in time) and let
        one row stand for each group. ``False`` fits all the rows that differ.
    device : str or torch.device, optional
        Where to compute; by default, where the data is.
    random_state : int or generator, optional
        Makes a fit repeatable on one device.

    Attributes
    ----------
    labels_ : array of shape (rows,)
        Each row's likeliest segment. Segments are numbered by rising dimension.
    probabilities_ : array of shape (rows, segments)
        The probability of each segment for each row.
    local_dimension_ : array of shape (rows,)
        A dimension that varies smoothly from row to row within each segment, also when there is only one.
    local_interval_ : array of shape (rows, 2)
        Its interval.
    n_components_ : int
        The number of segments.
    dimensions_ : array of shape (segments,)
        Their dimensions.
    weights_ : array of shape (segments,)
        Their shares of the distinct points.
    n_duplicates_ : int
        The number of rows that were merged into another, whose results they share.
    converged_ : bool
        Whether the fit converged. If not, `fit` warns.
    notes_ : list of str
        What a reader of the results should know, in plain sentences.
    """

    metric: str = "euclidean"
    period: Any = None
    merge_repeats: bool = True
    device: Device = None
    random_state: Seed = None

    _saved = "labels_ probabilities_ n_components_ dimensions_ weights_ n_duplicates_ converged_ notes_"
    _saved += " local_dimension_ local_interval_"

    def _read(
        self, X: ArrayLike, n_ratios: int | None, q: int, groups: ArrayLike | None, group: Group
    ) -> Data:
        settings = {name: getattr(self, name) for name in ("metric", "period", "merge_repeats", "device")}
        data, found = read_data(
            X, n_ratios, q, type(self).__name__, groups=groups, process_group=group, **settings
        )
        source, self.notes_ = found.source, list(found.notes)
        if data.reach > data.n_ratios + 1:
            self.notes_.append(
                f"Many distances tie, so the ratios reach to the {data.reach} nearest neighbours."
            )
        # A rank may have no rows, and scikit-learn counts features on a row.
        self._check_features(X, source if len(source) else source.new_zeros(1, source.shape[1]), reset=True)
        return data

    def _set_labels(self, X: ArrayLike, data: Data, probabilities: Tensor) -> None:
        """Keep the fitted points with their ``(points, segments)`` probabilities, and label the rows."""
        self._data, self._probabilities, self._output = data, probabilities, Output.like(X)
        self.probabilities_ = self._per_row(probabilities)
        self.labels_ = self._per_row(probabilities.max(1).indices)
        self.n_components_, self.n_duplicates_ = probabilities.shape[1], data.n_duplicates

    def _set_local_dimensions(self) -> tuple[Tensor, Tensor]:
        labels = self._probabilities.max(1).indices
        local = local_dimensions(self._data, labels, getattr(self, "confidence", 0.95))
        self.local_dimension_, self.local_interval_ = map(self._per_row, local)
        return local

    def _per_row(self, values: Tensor) -> Any:
        """Values of the distinct points, for every input row and in the input's kind."""
        return self._output(values[self._data.inverse])

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"reference": reference_state(self._data, self._probabilities)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        reference = restore_reference(state.pop("reference"), state["n_duplicates_"])
        mixture = super()._from_state(state)
        (mixture._data, mixture._probabilities), mixture._output = reference, Output.like(state["labels_"])
        if "local_dimension_" not in state:
            mixture._set_local_dimensions()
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
        statistics = scaled_statistic(lengths[:, : data.reach], data.n_ratios)[:, None]
        log_likelihood = data.n_ratios * dimensions.log() - dimensions * statistics
        probabilities = (log_prior + weight * log_likelihood).softmax(1)
        copies, nearest = count_copies(lengths) > 0, indices[:, 0]
        return self._probabilities[nearest].where(copies[:, None], probabilities.to(self._probabilities))

    def predict(self, X: ArrayLike, *, process_group: Group = None) -> Any:
        """The segments of new rows, from their neighbours among the fitted points.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            New rows, or if precomputed their distances to the fitted rows. A fitted point gets its own label.
        process_group : ProcessGroup, optional
            That of the fit. Every rank calls this with its own new rows.

        Returns
        -------
        array of shape (rows,)
            The likeliest segments.
        """
        return Output.like(X)(self._classify(X, process_group).max(1).indices)

    def predict_proba(self, X: ArrayLike, *, process_group: Group = None) -> Any:
        """The probability of each segment for new rows.

        Parameters
        ----------
        X : array-like of shape (rows, features)
            As in `predict`.
        process_group : ProcessGroup, optional
            As in `predict`.

        Returns
        -------
        array of shape (rows, segments)
            Probabilities that sum to 1 in each row.
        """
        return Output.like(X)(self._classify(X, process_group))

    def fit_predict(self, X: ArrayLike, y: None = None, **settings: Any) -> Any:
        """Fit, and return ``labels_``.

        Parameters
        ----------
        X : array-like of shape (rows, features), or Neighbors
            The data.
        y : None
            Ignored.
        **settings
            Passed to `fit`.

        Returns
        -------
        array of shape (rows,)
            Each row's likeliest segment.
        """
        return self.fit(X, **settings).labels_

    def dimension_by_class(self, labels: ArrayLike) -> Any:
        """Compare the dimension between classes of the fitted rows.

        Parameters
        ----------
        labels : array-like of shape (rows,)
            Each row's class. Rows without one are left out.

        Returns
        -------
        pandas.DataFrame
            For each class its size, the mean, median and standard deviation of ``local_dimension_`` in it,
            and its share in each segment.
        """
        import pandas as pd

        dimensions, segments = self._fitted("local_dimension_").cpu(), self._fitted("labels_").cpu()
        classes, codes = as_labels(labels, len(dimensions), dimensions.device)
        index = pd.Categorical.from_codes(codes.numpy(), classes)
        shares = {f"segment {k}": (segments == k).numpy() for k in range(self.n_components_)}
        rows = pd.DataFrame({"dimension": dimensions.numpy()} | shares).groupby(index, observed=False)
        table = rows["dimension"].agg(["size", "mean", "median", "std"]).join(rows[list(shares)].mean())
        return table.set_axis(pd.Index(classes, name="class"))

    def plot(self, X: ArrayLike | None = None, ax: Any = None) -> Any:
        """Draw the segments on a projection, by `torchid.plot.mixture.plot_segments`.

        Parameters
        ----------
        X : array-like of shape (rows, coordinates), optional
            Any coordinates of the fitted rows; by default the data.
        ax : matplotlib.axes.Axes, optional
            Where to draw.

        Returns
        -------
        matplotlib.axes.Axes
            The axes drawn on.
        """
        from torchid.plot.mixture import plot_segments

        return plot_segments(self, X, ax)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        # scikit-learn's checks read these tags of whatever has a predict_proba.
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags
