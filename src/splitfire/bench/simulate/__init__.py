"""Replays a trace through the real router and schedulers, in simulated time, to size a fleet."""
