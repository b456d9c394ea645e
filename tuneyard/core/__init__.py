"""Private. What the service, the worker and the trainer share."""
