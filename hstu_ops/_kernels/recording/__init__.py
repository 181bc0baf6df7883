"""Runs a pass once on stand-ins, and writes down its allocations and launches as straight-line Python."""
