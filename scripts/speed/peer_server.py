"""Runs in the peers' interpreter. Each line of input is a call, and each line of output its result.

It imports nothing of ktpack, so that the peers can live in an environment of their own.
"""

import json
import os
import sys
import time
from typing import Any


class KtKernel:
    """One routed layer in KTransformers' own operator, on one thread."""

    def __init__(self, hidden: int, width: int, experts: int, top_k: int, bits: int) -> None:
        import kt_kernel
        import torch

        torch.set_num_threads(1)
        self.version = f"{kt_kernel.__version__}, {kt_kernel.__cpu_variant__} build"
        self.hidden, self.experts, self.top_k, ext = hidden, experts, top_k, kt_kernel.kt_kernel_ext
        pool = ext.WorkerPoolConfig()
        pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [1]
        self.cpu = ext.CPUInfer(pool)
        # Each projection gets its own packed copy, so one source can serve all three.
        weights = (torch.randn(hidden * width) * 0.02).bfloat16().repeat(experts)
        self.config = config = ext.moe.MOEConfig(experts, top_k, hidden, width, 0)
        config.pool, config.layer_idx, config.max_len = self.cpu.backend_, 0, 512
        config.gate_proj = config.up_proj = config.down_proj = weights.data_ptr()
        self.layer, order = getattr(ext.moe, f"AMXInt{bits}_MOE")(config), torch.arange(experts)
        self.cpu.submit(self.layer.load_weights_task(order.data_ptr()))
        self.cpu.sync()

    def seconds(self, tokens: int, calls: int) -> list[float]:
        import torch

        count, times = torch.tensor([tokens], dtype=torch.int32), []
        out = torch.zeros(tokens, self.hidden, dtype=torch.bfloat16)
        for _ in range(calls):
            x = torch.randn(tokens, self.hidden).bfloat16()
            logits, ids = torch.randn(tokens, self.experts).topk(self.top_k)
            topk_weights = logits.softmax(-1)
            pointers = [tensor.data_ptr() for tensor in (ids, topk_weights, x, out)]
            began = time.perf_counter()
            self.cpu.submit(self.layer.forward_task(count.data_ptr(), self.top_k, *pointers, False))
            self.cpu.sync()
            times.append(time.perf_counter() - began)
        return times


class LlamaCpp:
    """llama.cpp's C interface with its default settings, as its own llama-bench drives it."""

    def __init__(self, path: str, threads: int, texts: list[list[int]]) -> None:
        import llama_cpp as api

        self.api, self.texts, self.version = api, texts, f"llama-cpp-python {api.__version__}"
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = len(texts) * (len(texts[0]) + -len(texts[0]) % 256)
        options.n_seq_max, options.n_threads, options.n_threads_batch = len(texts), threads, threads
        self.context = api.llama_init_from_model(model, options)
        self.batch = api.llama_batch_init(512, 0, 1)

    def _feed(self, places: list[tuple[int, int]], outputs: int) -> None:
        batch = self.batch
        batch.n_tokens = len(places)
        for i, (sequence, position) in enumerate(places):
            batch.token[i], batch.pos[i] = self.texts[sequence][position], position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.logits[i] = i >= len(places) - outputs
        if self.api.llama_decode(self.context, batch):
            raise SystemExit("llama_decode failed")
        self.api.llama_synchronize(self.context)

    def _forget(self, start: int) -> None:
        for sequence in range(len(self.texts)):
            self.api.llama_memory_seq_rm(
                self.api.llama_get_memory(self.context), sequence, start, -1
            )

    def prefill(self, tokens: int) -> float:
        self._forget(0)
        began = time.perf_counter()
        for sequence in range(len(self.texts)):
            for start in range(0, tokens, 512):
                self._feed([(sequence, at) for at in range(start, min(start + 512, tokens))], 1)
        return len(self.texts) * tokens / (time.perf_counter() - began)

    def decode(self, start: int, tokens: int) -> float:
        self._forget(start)
        began, count = time.perf_counter(), len(self.texts)
        for at in range(start, start + tokens):
            self._feed([(sequence, at) for sequence in range(count)], count)
        return count * tokens / (time.perf_counter() - began)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # both peers log to standard output from native code
    peer: Any = None
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if peer is None:
            peer = {"kt-kernel": KtKernel, "llama.cpp": LlamaCpp}[name](*arguments)
            result = peer.version
        else:
            result = getattr(peer, name)(*arguments)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
