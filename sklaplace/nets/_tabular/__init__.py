"""The built-in networks for raw tables."""
