"""Each optimizer stated once: its state, the options that make a kind, and its math."""
