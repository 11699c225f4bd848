"""Honest uncertainty for neural networks, behind scikit-learn's interface."""
