"""Figures. Each function takes a fitted object and an optional Axes, and returns the Axes."""
