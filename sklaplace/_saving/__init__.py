"""The saved form of a fitted object, and the reader of the earlier one."""
