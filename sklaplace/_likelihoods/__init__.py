"""The Gaussian over a network's outputs, and the likelihoods that turn it into predictions."""
