"""The host's step under offload."""
