"""A torch module's layers, logits and Jacobians."""
