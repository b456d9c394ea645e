"""Trying a model: chat completions, and the list of models."""
