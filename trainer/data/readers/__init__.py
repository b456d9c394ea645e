"""Rows from a file of any supported format, a few at a time, each with its line."""

from .formats import FORMAT_OF_SUFFIX, OTHER_SPREADSHEETS, ReadOptions, format_suffix, read_file
from .plain_text import TextUnit

__all__ = ["FORMAT_OF_SUFFIX", "OTHER_SPREADSHEETS", "ReadOptions", "TextUnit", "format_suffix", "read_file"]
