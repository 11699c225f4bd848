"""The mathematics, on tensors. Knows neither scikit-learn nor skorch."""
