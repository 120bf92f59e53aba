"""Fitting a model to a log."""
