"""What a row means: a chat, a text or token ids, whichever way it was written down."""
