"""Tile IR: its builders and passes, and its lowering to wave-level operations."""
