"""Rows that are not independent of each other."""
