"""The CPU fast path: a small C library and its binding."""
