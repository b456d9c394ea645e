"""What an architecture's tiny configuration needs beyond the rules. `start` is given to the default one."""

EXCEPTIONS = {}
