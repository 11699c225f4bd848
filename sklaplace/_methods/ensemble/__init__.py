"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell, arXiv 1612.01474)."""
