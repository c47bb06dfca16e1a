"""The pipeline for a loop of two chained dots."""
