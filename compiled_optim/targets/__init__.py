"""Running one kind of update over many tensors."""
