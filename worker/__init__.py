"""Private. The Celery worker: it claims jobs and supervises the trainer's ranks."""
