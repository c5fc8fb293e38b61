"""Sampling a mixture: the sweep, its moves and starts, the length of a run and its diagnostics."""
