"""Tests that lower through the real torchair, with or without an NPU."""
