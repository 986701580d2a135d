"""Compiles annotated Python to machine code, and the vector operations that it may use."""
