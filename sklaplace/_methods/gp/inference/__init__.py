"""The mathematics of Gaussian processes. Only ``training`` needs GPyTorch."""
