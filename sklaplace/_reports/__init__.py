"""Reports on a model in use: whether it is still calibrated, and whether its rows have drifted."""
