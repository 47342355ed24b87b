"""The parts of `compile_train_step`: its one graph, and the separate graphs that it falls back to."""
