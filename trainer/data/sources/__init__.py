"""Finding the files that a spec names, on disk or on the hub."""
