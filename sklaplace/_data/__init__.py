"""Rows as users give them and as networks take them: frames, batches, duplicates and splits."""
