"""`python -m bench`: optimizer steps, eager against compiled."""
