"""Our step inside DeepSpeed's engine."""
