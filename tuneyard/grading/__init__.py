"""Scoring answers, for the trainer and the service alike. It needs no torch."""
