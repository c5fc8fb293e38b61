"""The published estimators, one file for each or for a close family."""
