"""Passes that find the update chains in a graph from Dynamo, and group them."""
