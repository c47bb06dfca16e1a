"""Tools that show what is inside a kernel, and how its speed changes."""
