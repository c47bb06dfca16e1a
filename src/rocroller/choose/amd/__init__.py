"""Choosing for AMD chips."""
