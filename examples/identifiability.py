"""Whether a regression is identified, judged by the dimension of its posterior draws.

Run ``python examples/identifiability.py``. In the second model two coefficients share the intercept and two
share a regressor. Its draws spread as far as the vague prior allows along the two directions that the data
leave free, and next to those the other three are too thin to see: the dimension falls from 5 to about 2.
"""

import numpy as np

import torchid

rng = np.random.default_rng(0)
one, (x1, x2, x3, x4) = np.ones(500), rng.uniform(-2, 2, (4, 500))
y = 1 + 2 * x1 - x2 + 0.5 * x3 + x4 + rng.normal(size=500)

for name, columns in {"identified": [one, x1, x2, x3, x4], "not identified": [one, one, x2, x2, x4]}.items():
    design = np.column_stack(columns)
    # With unit noise and a N(0, 10^2) prior on each coefficient, the posterior is Gaussian.
    covariance = np.linalg.inv(design.T @ design + np.eye(5) / 100)
    draws = rng.multivariate_normal(covariance @ design.T @ y, covariance, 2000)
    model = torchid.BNPHidalgo(random_state=0).fit(draws)
    for dimension, (low, high) in zip(model.dimensions_, model.intervals_, strict=True):
        print(f"{name}: dimension {dimension:.2f} ({low:.2f} to {high:.2f}) of 5 coefficients")
