"""Private. The HTTP API, and the scheduler that runs beside it."""
