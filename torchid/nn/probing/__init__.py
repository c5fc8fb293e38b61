"""Probing a network's representations."""
