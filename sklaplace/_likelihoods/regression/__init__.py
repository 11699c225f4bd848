"""Regression: the mean link, the scale of the noise, its shape, and the distribution they give."""
