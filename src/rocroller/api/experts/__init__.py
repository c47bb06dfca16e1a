"""`rr.grouped_matmul`, and the layer of experts that is made of it: `rr.moe`."""
