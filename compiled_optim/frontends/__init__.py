"""The ways in: the `step` method, `torch.compile`, capture and the compiled training step."""
