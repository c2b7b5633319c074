"""How weights are described, stored and loaded."""
