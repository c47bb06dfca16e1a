"""Choosing for Hopper."""
