"""The figures of the RGPR paper's appendix (arXiv 2010.02709) for the data sets used here."""

_METHODS = "MAP", "Temperature", "Ensemble", "GP-DSCS", "LLL", "LLL-RGPR-LL", "LLL-RGPR-OOD"
_MNIST = {
    ("test", "accuracy"): (99.4, 99.4, 99.6, 99.3, 99.4, 99.2, 99.1),
    ("test", "ECE"): (5.4, 9.9, 12.5, 4.5, 14.0, 15.8, 19.6),
    ("test", "MMC"): (99.2, 99.5, 99.1, 99.2, 97.4, 97.0, 96.1),
    ("Fashion", "MMC"): (79.8, 85.0, 71.7, 79.1, 64.6, 18.1, 15.5),
    ("Fashion", "FPR@95"): (26.8, 27.3, 11.3, 25.5, 19.1, 1.3, 0.0),
    ("Fashion", "AUROC"): (92.2, 92.2, 96.6, 92.7, 96.8, 99.7, 99.8),
    ("uniform noise", "MMC"): (100.0, 100.0, 99.9, 100.0, 95.7, 15.1, 15.1),
    ("uniform noise", "FPR@95"): (100.0, 100.0, 100.0, 100.0, 99.7, 0.0, 0.0),
    ("uniform noise", "AUROC"): (0.1, 0.4, 42.6, 0.1, 84.6, 99.9, 99.8),
}

#: Tables 5 to 8, in percent. AUPRC is left out, as it depends on the sizes of the sets.
MNIST = {column: dict(zip(_METHODS, row, strict=True)) for column, row in _MNIST.items()}
MNIST["test", "ECE"] |= {"ACET": 5.9, "OE": 14.7}

#: Table 9, for MNIST: the input's kernel variance, then three layers'.
KERNEL_VARIANCES = {
    "LLL-RGPR-LL": (3.3939e-08, 5.4485e-07, 1.1377e-07, 2.3509e-03),
    "LLL-RGPR-OOD": (1.7384e-05, 1.6409e-06, 1.3555e-07, 2.5206e-03),
    "LLL-RGPR-photos": (3.5457e-08, 5.9255e-07, 1.1685e-07, 2.4544e-03),
}
