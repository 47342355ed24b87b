"""The `cpu` target: kernels printed as C++, built and cached on disk."""
