"""Passes that turn one tensor's update into a kernel."""
