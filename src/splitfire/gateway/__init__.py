"""The front of the server: it handles all text, and sends workers only tokens."""
