"""Finds a model's files and reads what they say, short of the weights themselves."""
