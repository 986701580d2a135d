"""The hybrid engine: the decoder on a graphics card, and most routed experts on the CPU pool."""

from ktruntime.model.gpu.loading import load_hybrid

__all__ = ["load_hybrid"]
