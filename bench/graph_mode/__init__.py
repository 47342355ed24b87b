"""`python -m bench.graph_mode`: clipping, loss scaling and the whole training step."""
