"""The estimators: one method a file, over a shared skeleton."""
