"""The settings, declared once for the flags and for `ktruntime.load`."""
