"""The texts that accuracy is judged on, and the KL divergence from transformers in float32."""

import gettext
import inspect
import tarfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW, WINDOWS = 512, 4
TEXTS = "English", "Chinese", "Code"


def texts() -> dict[str, str]:
    """Python's language reference, GNU coreutils' Chinese help, and a standard library module."""
    messages = gettext.translation("coreutils", "/usr/share/locale", ["zh_CN"])._catalog.values()
    chinese = (m for m in messages if len(m) > 40 and sum(c >= "一" for c in m) > len(m) / 2)
    return {
        "English": "\n".join(topics[name] for name in sorted(topics)),
        "Chinese": "".join(chinese),
        "Code": inspect.getsource(tarfile).partition("\nclass _Stream")[2],
    }


def float_model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def model_logits(model: Any, windows: Tensor) -> Tensor:
    return torch.cat([model(w[None], logits_to_keep=WINDOW // 2).logits for w in windows])


class Judge:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (path := folder / "windows.pt").exists():
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(MODEL)
            ids = [
                tokenizer(text[:30000]).input_ids[: WINDOW * WINDOWS] for text in texts().values()
            ]
            torch.save(torch.tensor(ids).view(len(TEXTS), WINDOWS, WINDOW), path)
        self.windows: dict[str, Tensor] = dict(zip(TEXTS, torch.load(path)))

    def divergence(self, text: str, logits: Tensor) -> float:
        path = self.folder / f"{text}.pt"
        if not path.exists():
            torch.save(model_logits(float_model(), self.windows[text]).log_softmax(-1), path)
        pairs = zip(torch.load(path, mmap=True), logits, strict=True)
        return float(
            np.mean([(p.exp() * (p - q.log_softmax(-1))).sum(-1).mean() for p, q in pairs])
        )

    def divergences(self, logits: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """`logits` gives those of the second half of each window."""
        return {text: self.divergence(text, logits(ids)) for text, ids in self.windows.items()}
