"""All uses of torch's private APIs. They probe for features, and never compare versions."""
