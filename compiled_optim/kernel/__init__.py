"""What the passes produce and the targets consume."""
