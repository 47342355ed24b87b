"""What an optimizer keeps for each parameter: making it, checking it, converting it."""
