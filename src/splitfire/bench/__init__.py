"""Loads a server and reports what it did."""
