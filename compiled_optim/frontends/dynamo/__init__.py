"""Steps that Dynamo traces: our `torch.compile` backend, and optimizers that have no rule."""
