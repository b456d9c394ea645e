"""Rows from a file of any supported format, a few at a time, each with its line."""
