"""From an estimator's skorch net to a ``Problem``: adapting, training, seeding and the cache."""
