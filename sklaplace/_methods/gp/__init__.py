"""Gaussian processes: on a table, on a network's features, or on a model's residuals."""
