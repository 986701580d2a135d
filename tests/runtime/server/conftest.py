import sys
from types import SimpleNamespace

import pytest

from runtime.server.harness import (
    PASSWORD,
    SCRIPTED,
    TEMPLATE,
    VOCAB,
    byte_tokenizer,
    repack,
    serving,
)
from runtime.server.scripted import ScriptedModel


def pytest_itemcollected(item):
    """The openai client warns about every use of /v1/completions."""
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))


@pytest.fixture(scope="session")
def pack_with(tiny_pack, scratch):
    """A pack for the scripted model, with the given small files in place of the usual ones."""
    tokenizer = byte_tokenizer(["<tool_call>", "</tool_call>"], ["<think>", "</think>"])
    usual = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "<|im_end|>"}},
        "generation_config.json": None,
        "chat_template.jinja": TEMPLATE,
    }
    source = tiny_pack("mixtral", vocab_size=VOCAB)
    return lambda files: repack(source, scratch() / "pack", usual | files)


@pytest.fixture(scope="session")
def pack(pack_with):
    return pack_with({})


@pytest.fixture(scope="session")
def server(pack):
    """Not forked, so that one server starts just as a user's does."""
    with serving(pack, "--chunk-size", 96, "--no-idle-prefill", program=SCRIPTED) as server:
        yield server


@pytest.fixture(scope="session")
def other_pack(pack_with):
    return pack_with({"generation_config.json": {"top_k": 1}})


@pytest.fixture(scope="session")
def other(other_pack):
    """A server whose defaults differ."""
    names = "--allowed-hosts", "LLM.test:443, *.tunnel.test", "--cors-origins", "http://app.test"
    with serving(other_pack, "--no-prefix-cache", "--thinking", "off", *names) as server:
        yield server


@pytest.fixture(scope="session")
def locked(pack):
    """A server that has a key, and never finishes loading."""
    flags = "--api-key", PASSWORD, "--served-model-name", "unlisted/model"
    with serving(pack, *flags, env={"SCRIPTED_LOAD_SECONDS": "86400"}) as server:
        yield server
        server.process.kill()  # or it would wait for the engine


@pytest.fixture
def scripted_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "ktruntime.loading", SimpleNamespace(load_model=ScriptedModel))
