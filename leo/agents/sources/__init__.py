"""Sources: where an agent's streams come from."""
