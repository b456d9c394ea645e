"""From a chat to its examples: each answer after the prompt that inference builds for it."""
