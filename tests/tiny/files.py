"""Reads and writes a checkpoint's files."""

import json

from safetensors.torch import load_file, save_file

from tiny.vocabulary import BOS, CHAT_TEMPLATE, EOS, tokenizer


def write_tensors(folder, tensors, shards=1):
    """Replaces the weights. Tensors are dealt in turn, so a scale lies apart from its weight."""
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    homes = {name: files[number % shards] for number, name in enumerate(sorted(tensors))}
    for file in files:
        held = {name: tensor for name, tensor in tensors.items() if homes[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def write_small_files(folder, values):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": values,
        "generation_config.json": {"bos_token_id": 1, "eos_token_id": 0},
        "tokenizer_config.json": {
            "bos_token": BOS,
            "eos_token": EOS,
            "chat_template": CHAT_TEMPLATE,
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    tokenizer().save(str(folder / "tokenizer.json"))
