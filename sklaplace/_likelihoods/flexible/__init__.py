"""Noise of any shape: a small mixture density network, fitted to held-out errors."""
