"""Each operation three ways: a plain torch reference, a CPU fast path and a GPU fast path."""
