"""Folds, linear models, metrics, intervals and survival: arrays in, numbers out."""
