"""Moves entries between a host buffer and the disk or the store. Any rank that maps the buffer can do this."""
