"""From an optimizer's `state` and `param_groups` to launches on a target."""
