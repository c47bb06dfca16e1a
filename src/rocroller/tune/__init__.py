"""Searches for the fastest Solution of each shape, and keeps what it finds."""
