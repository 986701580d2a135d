"""Has kt-kernel compute the layers that a file describes. Bad weights can crash it."""

import os
import sys

import torch
from kt_kernel import kt_kernel_ext as ext
from kt_kernel.utils.loader import SafeTensorLoader

UNSUPPORTED = 77
ROLES = ("gate", "up", "down")


def compute(cpu, case):
    """From the exported folder, or else from BF16 weights that kt-kernel quantizes itself."""
    x, ids, shares = case["x"], case["ids"], case["shares"]
    experts, top_k = case["experts"], ids.shape[1]
    config = ext.moe.MOEConfig(experts, top_k, x.shape[1], case["width"], 0)
    config.layer_idx, config.pool, config.max_len = case["layer"], cpu.backend_, 64
    if "folder" in case:
        arrays = SafeTensorLoader(case["folder"]).load_experts(f"blk.{case['layer']}")
        for role in ROLES:
            for field, name in (("projs", role), ("scales", f"{role}_scale")):
                addresses = [[array.ctypes.data for array in shard] for shard in arrays[name]]
                setattr(config, f"{role}_{field}", addresses)
    else:
        for role in ROLES:
            setattr(config, f"{role}_proj", case[role].data_ptr())
    layer, order = getattr(ext.moe, f"AMXInt{case['bits']}_MOE")(config), torch.arange(experts)
    cpu.submit(layer.load_weights_task(order.data_ptr()))
    cpu.sync()
    count, out = torch.tensor([len(x)], dtype=torch.int32), torch.zeros_like(x)
    addresses = [tensor.data_ptr() for tensor in (ids, shares, x, out)]
    cpu.submit(layer.forward_task(count.data_ptr(), top_k, *addresses, False))
    cpu.sync()
    return out.float()


if __name__ == "__main__":
    if not hasattr(ext.moe, "AMXInt4_MOE"):
        sys.exit(UNSUPPORTED)
    shards, cases = torch.load(sys.argv[1])
    pool = ext.WorkerPoolConfig()
    pool.subpool_count = shards
    pool.subpool_numa_map, pool.subpool_thread_count = [0] * shards, [1] * shards
    cpu = ext.CPUInfer(pool)
    torch.save([compute(cpu, case) for case in cases], sys.argv[1])
    os._exit(0)  # its threads spin until the process ends
