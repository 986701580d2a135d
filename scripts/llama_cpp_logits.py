"""The llama.cpp side of bench-accuracy, run by an interpreter that has llama-cpp-python.

Usage: llama_cpp_logits.py F16_GGUF TYPE OUT_GGUF IDS_NPY LOGITS_NPY [IMPORTANCE_NPZ]
Quantizes unless OUT_GGUF exists, then saves the logits of each window's second half.
"""

import ctypes
import sys
from pathlib import Path

import llama_cpp
import numpy as np


def quantize(source: Path, kind: str, target: Path, importance: dict[str, np.ndarray]) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    entries = (llama_cpp.llama_model_imatrix_data * (len(importance) + 1))()  # ends with a null
    for entry, (name, values) in zip(entries, importance.items()):
        entry.name, entry.size = name.encode(), values.size
        entry.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    if importance:
        options.imatrix = entries
    partial = target.with_suffix(".partial")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not make {kind}.")
    partial.rename(target)


def logits(path: Path, windows: np.ndarray) -> np.ndarray:
    size, results = windows.shape[1], []
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = size
    options.n_threads = options.n_threads_batch = 1
    context = llama_cpp.llama_init_from_model(model, options)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    batch = llama_cpp.llama_batch_init(size, 0, 1)
    batch.n_tokens = size
    for window in windows.tolist():
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        for i, token in enumerate(window):
            batch.token[i], batch.pos[i], batch.logits[i] = token, i, i >= size // 2
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if llama_cpp.llama_decode(context, batch):
            raise SystemExit("llama_decode failed.")
        found = llama_cpp.llama_get_logits(context)
        results.append(np.ctypeslib.as_array(found, (size // 2, vocabulary)).copy())
    return np.stack(results)


if __name__ == "__main__":
    source, kind, target, ids, output, *importance = sys.argv[1:]
    llama_cpp.llama_backend_init()
    if not Path(target).exists():
        quantize(Path(source), kind, Path(target), dict(np.load(*importance)) if importance else {})
    np.save(output, logits(Path(target), np.load(ids)))
