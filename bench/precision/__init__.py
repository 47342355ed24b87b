"""`python -m bench.precision`: the storage formats for 16-bit weights."""
