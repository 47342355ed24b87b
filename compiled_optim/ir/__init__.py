"""The kernel, and the ops that it is made of. The passes produce it and the targets consume it."""
