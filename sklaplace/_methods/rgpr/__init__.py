"""ReLU-GP residuals (Kristiadi, Hein and Hennig, arXiv 2010.02709)."""
