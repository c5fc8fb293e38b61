"""`estimate`: measure the data at several scales, decide on a dimension, and explain it."""
