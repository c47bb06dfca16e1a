"""The `rocroller` command."""
