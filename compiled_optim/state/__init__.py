"""An optimizer's per-parameter state: making, checking, converting, saving and loading it."""
