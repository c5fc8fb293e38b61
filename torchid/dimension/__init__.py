"""Estimators of one intrinsic dimension for a whole cloud, or for each of its points."""
