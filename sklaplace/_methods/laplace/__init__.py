"""The Laplace approximation, and ICLA."""
