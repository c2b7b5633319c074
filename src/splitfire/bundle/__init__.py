"""Bundles: a model's folder, entropy-coded for storage and distribution."""
