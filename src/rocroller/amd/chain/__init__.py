"""The pipeliner for a loop of two chained dots.

`geometry` deals the tile to waves and lanes, `tiles` says how each stream lies in LDS, and `plan`
joins those. `items` then writes the kernel: `loads` fills LDS, `trips` is the loop, and `parts`
merges what several workgroups have done for one item.
"""
