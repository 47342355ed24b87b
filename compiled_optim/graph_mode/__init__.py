"""Steps that are recorded once and replayed, or joined with forward and backward."""
