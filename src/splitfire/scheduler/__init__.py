"""Decides what each step computes, and which pages hold it."""
