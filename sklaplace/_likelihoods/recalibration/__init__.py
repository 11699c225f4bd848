"""Corrections to a fitted model's predictions, from rows that were labelled after its fit."""
