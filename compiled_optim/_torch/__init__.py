"""The only home of torch's private APIs. It probes for features, and never compares versions."""
