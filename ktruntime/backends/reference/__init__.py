"""Plain torch in float32, which the other back ends are checked against."""
