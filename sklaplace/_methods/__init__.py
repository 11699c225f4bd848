"""One method a folder, with its estimators and its mathematics."""
