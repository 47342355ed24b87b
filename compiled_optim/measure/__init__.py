"""Timing and memory of steps: `benchmark`, and what the programs in bench/ share with it."""
