"""Private. The trainer: a spec and a folder in, events and files out."""
