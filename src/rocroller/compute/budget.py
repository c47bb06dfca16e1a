"""The registers that evaluating a tile may take."""

LIVE_WORDS = 64  # of values being computed; a longer vector is evaluated in slices
MOST_LOADED_WORDS = 64  # of loads that are on their way
REGISTERS_PER_LOADED_WORD = 6  # so a lane with few registers loads less far ahead
MOST_KEPT_ARGUMENTS = 16  # tensors and sizes, whose addressing a kernel keeps from use to use
