"""Mooncake: its Store as a tier, and its Transfer Engine as a transport."""
