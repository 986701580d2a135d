"""A checkpoint, and the transformers model with the same values."""

import json
from pathlib import Path

import torch

from tiny.configs import STATEFUL, config
from tiny.files import write_small_files, write_tensors
from tiny.models import load
from tiny.quantized import QUANTIZATIONS, is_quantized
from tiny.weights import random_tensors


def save(family, folder, *, shards=1, **options):
    """Writes a checkpoint. The other options are those of `_weights`."""
    values, stored, _ = _weights(family, **options)
    quant = options.get("quant")
    quantization = {"quantization_config": QUANTIZATIONS[quant][1]} if quant else {}
    write_small_files(Path(folder), values | quantization)
    write_tensors(Path(folder), stored, shards)


def oracle(family, *, shards=1, **options):
    """The float32 transformers model with the values that `save` writes.

    `model.saved` holds those values under their names on disk, the MTP layer's too.
    """
    values, _, saved = _weights(family, **options)
    beyond = f"model.layers.{values['num_hidden_layers']}.", "mtp."
    model = load(family, values, {n: t for n, t in saved.items() if not n.startswith(beyond)})
    model.saved = saved
    return model


def _weights(
    family, *, mtp=False, dtype=torch.bfloat16, seed=0, quant=None, gaussian=False, **overrides
):
    """The config, the tensors as they are stored, and their values.

    `quant` is a key of QUANTIZATIONS. `mtp="own"` gives that layer an embedding and a head that
    differ from the model's. `gaussian` is for tests of other programs' quantizers, whose errors
    are known only on such weights.
    """
    declared = "mtp_num_hidden_layers" if family in STATEFUL else "num_nextn_predict_layers"
    values = config(family, **({declared: 1} if mtp else {}) | overrides)
    stored, saved = {}, {}
    for name, tensor in random_tensors(family, json.dumps(values), mtp, seed, gaussian).items():
        if not tensor.is_floating_point():
            stored[name] = saved[name] = tensor
            continue
        tensor = tensor.to(torch.float32 if name.endswith("correction_bias") else dtype, copy=True)
        encoded, decoded = {name: tensor}, tensor.float()
        if quant and is_quantized(name, tensor, quant):
            encoded, decoded = QUANTIZATIONS[quant][0](name, decoded)
        stored |= encoded
        saved[name] = decoded
    return values, stored, saved
