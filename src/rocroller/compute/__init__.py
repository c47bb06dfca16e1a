"""Map, reduce, convert and merge: the arithmetic of a Program, once for every back end."""
