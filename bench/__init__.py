"""Benchmarks: `python -m bench` times optimizer steps, `python -m bench.finetune` trains a real model."""
