"""A short pretraining run from scratch."""
