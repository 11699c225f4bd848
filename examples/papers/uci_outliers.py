"""Error bars near the data and far from it, with and without RGPR (the RGPR paper's Table 11).

This is ``python -m sklaplace.experiments``, and takes the same arguments.
"""

from sklaplace.experiments.__main__ import main

if __name__ == "__main__":
    main()
