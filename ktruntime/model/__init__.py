"""The model: one decoder, the back ends that it runs on, and loading."""

from ktruntime.model.loading import load_model
from ktruntime.model.runner import Model

__all__ = ["Model", "load_model"]
