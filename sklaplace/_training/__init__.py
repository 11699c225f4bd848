"""From an estimator's skorch net to a ``FitContext``: adapting, training, seeding and the cache."""
