"""What a Solution means on Hopper, whether it can be built, and how long it would take."""
