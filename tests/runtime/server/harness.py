"""Server processes, and packs with another tokenizer or template."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import requests
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ktformats.pack.manifest import describe_file, read_manifest, write_manifest
from runtime.server.forked import Forked

SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted.py"))]
REAL = [sys.executable, "-c", "from ktruntime.cli import main; main()"]
VOCAB = 384
PASSWORD = "sésame 钥匙"  # of the `locked` server

# Speaks Qwen3's dialect. `open_think` makes it end the prompt inside the think block.
TEMPLATE = """\
{% if tools %}<|im_start|>system\nCall with <tool_call>: {{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_think %}<think>{% endif %}"""


def byte_tokenizer(special=(), plain=()):
    """One token for each byte, so that every character beyond ASCII spans tokens."""
    pieces = ["<|im_end|>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>", "<s>", "<|im_start|>", "<|user|>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    return tokenizer


def repack(pack, folder, files):
    """A copy of the pack with other small files. None removes one."""
    shutil.copytree(pack, folder)
    manifest = read_manifest(folder)
    for name, content in files.items():
        manifest.files.pop(name, None)
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text)
            manifest.files[name] = describe_file(folder / name)
    write_manifest(folder, manifest)
    return folder


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.04)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        until(lambda: "Listening on" in self.log or process.poll() is not None)
        assert "Listening on" in self.log, self.log
        self.url = re.search(r"Listening on (\S+)", self.log)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine(self):
        return psutil.Process(self.process.pid).children()[0]

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def metric(self, name):
        found = re.search(rf"^ktruntime_{re.escape(name)} (\S+)$", self.get("/metrics").text, re.M)
        return float(found[1]) if found else 0

    def wait_until_idle(self):
        until(lambda: not self.metric("running_requests") + self.metric("waiting_requests"))

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)


@contextmanager
def serving(pack, *flags, program=None, env=None):
    """Without a program, it has the scripted model, and is forked to save time."""
    with tempfile.NamedTemporaryFile() as log:
        arguments = ["serve", str(pack), "--port", "0", *map(str, flags)]
        env = os.environ | (env or {})
        if program:
            process = subprocess.Popen([*program, *arguments], stderr=log, env=env)
        else:
            process = Forked(arguments, log.name, env)
        try:
            yield (server := Server(process, Path(log.name)))
            server.client.close()
            process.terminate()
            process.wait(60)
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
            process.wait()
