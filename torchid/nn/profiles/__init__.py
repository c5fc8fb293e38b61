"""From samples of layers to their dimensions, error bars and comparisons."""
