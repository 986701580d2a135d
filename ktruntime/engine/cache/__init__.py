"""The engine's one store of sequence state. The scheduler reserves, commits and releases it."""
