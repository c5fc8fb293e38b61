"""The fused scan for NVIDIA cards. Triton is imported only when it first runs."""

from torchid.neighbors.fused.trial import card_scan, objection

__all__ = ["card_scan", "objection"]
