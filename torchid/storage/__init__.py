"""Fitted estimators and results on disk, without pickle. docs/saving.md describes the format."""

from torchid.storage.archive import load, save

__all__ = ["load", "save"]
