"""What all estimators share: the steps of ``fit``, the predictions, and held-out rows."""
