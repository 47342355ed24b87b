"""`make gpu`: AdamW on a GPU against its goals."""
