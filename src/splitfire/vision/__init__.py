"""Reads image files, and says how each model wants an image cut up and written into its prompt. It needs no torch."""
