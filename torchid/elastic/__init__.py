"""Elastic maps and principal graphs: one energy, one solver and one projection."""
