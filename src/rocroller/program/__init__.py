"""Tile programs: what a workgroup computes, with no word of how a chip does it."""
