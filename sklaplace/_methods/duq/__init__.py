"""Deterministic uncertainty quantification (van Amersfoort et al., arXiv 2003.02037)."""
