"""Turning raw tables into a network's input."""

from sklaplace.preprocessing._encoder import TabularEncoder

__all__ = ["TabularEncoder"]
