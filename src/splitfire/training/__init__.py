"""Trains an EAGLE-3 head on its target's own answers."""
