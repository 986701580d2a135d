"""Chat templates: finding one, running it safely, and fitting a conversation to it."""
