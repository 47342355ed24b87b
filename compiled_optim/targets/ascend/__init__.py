"""The `ascend` target: kernels lowered to GE graphs through torchair."""
