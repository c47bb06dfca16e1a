"""The tracing language. It gives what NumPy gives, but for the departures in docs/language.md."""
