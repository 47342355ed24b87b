"""The `triton` target. Importing it does not import Triton."""
