"""Lists of shapes, as users and other libraries write them."""
