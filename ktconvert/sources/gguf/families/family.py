"""One entry of the table of GGUF architectures, and the keys that it reads."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ktconvert.sources.gguf.metadata import Metadata, Value
from ktconvert.sources.source import Shapes
from ktformats.limits import MOST_LAYERS

Values = dict[str, Any]  # of config.json


class ModelKeys(Metadata):
    """The keys under the architecture's name, and the settings that had to be assumed."""

    def __init__(self, metadata: Metadata, shapes: Shapes) -> None:
        architecture = metadata.get("general.architecture", str)
        super().__init__(metadata.values, metadata.name, f"{architecture}.")
        self.shapes = shapes
        self.vocabulary = metadata.get("tokenizer.ggml.pre", str, "")  # tells DeepSeek from Kimi
        self.assumed: Values = {}

    def or_assume(self, name: str, key: str, kind: type[Value], usual: Value) -> Values:
        if (value := self.find(key, kind)) is None:
            value = self.assumed[name] = usual
        return {name: value}

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.shapes)

    @property
    def layers(self) -> int:
        layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < layers <= MOST_LAYERS:
            raise self.error(f"it claims {layers} layers")
        return layers


class GgufFamily(NamedTuple):
    architecture: str  # as `general.architecture`
    model_type: str
    model_class: str
    sections: tuple[Callable[[ModelKeys], Values], ...]  # later ones override earlier ones
    permuted: bool = False  # llama.cpp interleaves the two halves of each Q and K head
    tiled: bool = False  # a DeltaNet's value heads take their key heads in turn, not in runs
    decoded: bool = True  # llama.cpp's converter has applied each vector's `Stored.decode`
    own_scales: tuple[str, ...] = ()  # roles whose `.scale` is another role, and no factor
    skipped: Mapping[str, str] = {}  # by a tensor's name, why it is left out
