"""Passes that make a graph fit for torchair, and map chains to CANN's fused ops."""
