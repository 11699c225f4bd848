"""SWA-Gaussian (Maddox, Garipov, Izmailov, Vetrov and Wilson, arXiv 1902.02476)."""
