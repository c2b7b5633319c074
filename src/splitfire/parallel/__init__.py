"""How a model is shared among ranks."""
