"""A process for work whose cost users' text decides, such as a pattern's, with limits on its time and memory."""
