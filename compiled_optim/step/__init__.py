"""One step of an optimizer that has a rule, from `step()` to the targets."""
