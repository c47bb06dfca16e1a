"""`rr.attention` and `rr.paged_attention`, from a call to an Attention and its Signature."""
