"""Judging a sweep's members: their ranking, its noise, and which are hopeless."""
