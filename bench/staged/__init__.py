"""Optimizers with reductions, and the extras of a step."""
