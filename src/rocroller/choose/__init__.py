"""The choosers: a Solution for a problem, by rule and with no search on a device."""
