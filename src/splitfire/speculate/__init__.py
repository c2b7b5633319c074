"""Guesses tokens for the target to check, as many as pay."""
