"""`python -m bench.overhead`: host time per tensor, and the first step."""
