"""Makes the plan, or refuses with the numbers. The KV cache gets its memory before GPU experts."""

from dataclasses import dataclass, replace
from math import inf

from ktformats.errors import KtError
from ktkernels.topology import Team
from ktruntime.gpu_memory import gpu_buffer_bytes, gpu_cache_bytes_per_token, ring_bytes
from ktruntime.options import ModelOptions
from ktruntime.planning.cards import find_gpus
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.hardware import Gpu, Hardware, gigabytes, read_hardware
from ktruntime.planning.nodes import choose_teams, room, shares
from ktruntime.step import PAGE

CACHE_SHARE = 0.5  # of the host's memory that is left, unless the user asks for more
AMPLE_TOKENS = 1 << 16  # so that a model with a short context still serves many requests
USABLE_TOKENS = 4096  # a smaller cache on the card has to be asked for
SPARE_CORES = 2  # with a card: one drives it, and one serves HTTP


@dataclass(frozen=True)
class Budget:
    """The bytes on one device."""

    free: int
    dense: int
    experts: int
    buffers: int
    cache: int = 0

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.buffers + self.cache

    def __str__(self) -> str:
        names = "dense weights", "experts", "buffers", "KV cache"
        sizes = self.dense, self.experts, self.buffers, self.cache
        return ", ".join(f"{name} {gigabytes(size)}" for name, size in zip(names, sizes) if size)


@dataclass(frozen=True)
class Card:
    index: int
    gpu: Gpu
    budget: Budget
    experts: int  # slots, over all layers

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    hardware: Hardware
    teams: list[Team]
    host: Budget
    card: Card | None
    context: int
    pages: int
    notes: list[str]  # why it is not what one might expect


def this_machine(options: ModelOptions) -> Hardware:
    return read_hardware(find_gpus([_card_index(options)]) if _may_use_card(options) else ())


def make_plan(footprint: Footprint, hardware: Hardware, options: ModelOptions) -> Plan:
    _check_options(footprint, options)
    index, notes = _choose_card(hardware, options), list[str]()
    card, pages = None, 0
    if index is not None:
        card, pages = _fill_card(footprint, index, hardware.gpus[index], options, notes)
        if len(hardware.gpus) > 1:
            notes.append(
                f"One of the {len(hardware.gpus)} cards is used; --device cuda:N picks it."
            )

    teams, host, host_pages = _fill_host(footprint, hardware, options, card is not None, notes)
    pages = pages or host_pages
    context = min(_context(footprint, options), pages * PAGE)
    if context < _context(footprint, options) and not options.kv_tokens:
        halve = " --kv-bits 8 would about double it." if options.kv_bits == 16 else ""
        notes.append(f"Memory limits the context.{halve}")
    return Plan(footprint, hardware, teams, host, card, context, pages, notes)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


def _least_pages(options: ModelOptions, otherwise: int = 1) -> int:
    return _pages(options.kv_tokens or options.context or otherwise)


def _context(footprint: Footprint, options: ModelOptions) -> int:
    return options.context or footprint.model.context


def _check_options(footprint: Footprint, options: ModelOptions) -> None:
    model = footprint.model
    if options.context and options.context > model.context:
        raise KtError(f"--context is {options.context:,}, but the model ends at {model.context:,}.")
    if options.context and options.kv_tokens and options.context > options.kv_tokens:
        raise KtError(f"--context {options.context} needs at least that many --kv-tokens.")
    if options.gpu_experts != "auto" and options.gpu_experts_ratio is not None:
        raise KtError("Give either --gpu-experts or --gpu-experts-ratio, not both.")
    if isinstance(options.gpu_experts, int) and options.gpu_experts > model.router.experts:
        raise KtError(f"--gpu-experts counts per layer, and a layer has {model.router.experts}.")
    if options.deferred_experts >= model.router.top_k:
        raise KtError(
            f"For this model, --deferred-experts can be at most {model.router.top_k - 1}."
        )
    formats = [f"amx{format}" for format in footprint.formats("expert")]
    if options.expect_format and formats != [options.expect_format]:
        raise KtError(
            f"The experts are {' and '.join(formats)}, not {options.expect_format}. "
            "A pack knows its format: leave out --kt-method or --expect-format."
        )
    kernel_flags = options.threads, options.pools, options.numa_nodes, options.kv_bits != 16
    if options.backend == "reference" and (any(kernel_flags) or "cuda" in options.device):
        raise KtError(
            "The reference back end takes no --threads, --pools, --numa-nodes, --kv-bits or GPU."
        )


def _may_use_card(options: ModelOptions) -> bool:
    return options.device != "cpu" and options.backend != "reference"


def _card_index(options: ModelOptions) -> int:
    return int(options.device.partition(":")[2] or 0)


def _choose_card(hardware: Hardware, options: ModelOptions) -> int | None:
    if _may_use_card(options) and _card_index(options) < len(hardware.gpus):
        return _card_index(options)
    if "cuda" in options.device:
        raise KtError(
            f"--device is {options.device}, but there are {len(hardware.gpus)} usable NVIDIA "
            "card(s), numbered from 0. See `ktruntime doctor`, or give --device cpu."
        )
    if flags := options.flags_needing_gpu():
        raise KtError(f"This run uses no GPU, so leave out {', '.join(flags)}.")
    return None


def _fill_card(
    footprint: Footprint, index: int, gpu: Gpu, options: ModelOptions, notes: list[str]
) -> tuple[Card, int]:
    model, layers = footprint.model, len(footprint.expert_sizes)
    page = PAGE * gpu_cache_bytes_per_token(model, options.kv_bits)
    slot = max(footprint.expert_sizes, default=1)
    buffers = gpu_buffer_bytes(model, options.chunk_size, options) + page  # one is for padding
    spare = gpu.free - footprint.dense - buffers

    asked = options.gpu_experts * layers if isinstance(options.gpu_experts, int) else None
    if options.gpu_experts_ratio is not None:
        asked = int(options.gpu_experts_ratio * footprint.expert_count)
    least = _least_pages(options, min(model.context, USABLE_TOKENS))
    ample = _pages(options.kv_tokens or max(_context(footprint, options), AMPLE_TOKENS))
    pages = max(least, min(ample, (spare - (asked or 0) * slot) // page))
    fitting = min(footprint.expert_count, (spare - pages * page) // slot)
    experts = max(0, fitting) if asked is None else asked
    budget = Budget(gpu.free, footprint.dense, experts * slot, buffers, pages * page)

    unstreamed = replace(options, gpu_prefill_threshold=0)
    streaming = buffers - page - gpu_buffer_bytes(model, options.chunk_size, unstreamed)
    if budget.total > gpu.free:
        if fitting >= 0:
            way = f"With this cache, --gpu-experts can be at most {fitting // layers}"
        elif spare >= page:
            way = f"Only {spare // page * PAGE:,} tokens of cache fit: set --context or --kv-tokens"
        elif budget.total - streaming <= gpu.free:
            way = f"It fits with --gpu-prefill-threshold 0, which frees {gigabytes(streaming)}"
        elif (smaller := footprint.recoded(dense="int4").dense) + buffers + least * page < gpu.free:
            way = (
                f"Converted with --dense int4, the dense weights take {gigabytes(smaller)} and fit"
            )
        else:
            way = "Use a larger card, or give --device cpu"
        raise KtError(_shortage(f"on cuda:{index} ({gpu.name})", budget, way))
    if streaming and pages < ample:
        notes.append(
            f"GPU prefill takes {gigabytes(streaming)}; --gpu-prefill-threshold 0 frees it."
        )
    if asked is None and experts < footprint.expert_count:
        notes.append(
            "The KV cache comes first, and GPU experts get the rest: "
            f"each takes the room of {slot * PAGE // page:,} tokens."
        )
    return Card(index, gpu, budget, experts), pages


def _fill_host(
    footprint: Footprint,
    hardware: Hardware,
    options: ModelOptions,
    with_card: bool,
    notes: list[str],
) -> tuple[list[Team], Budget, int]:
    """Experts on the card stay on the host as well, so that others can take their slots."""
    context, page = _context(footprint, options), footprint.page(options.kv_bits)

    def budget(teams: int, threads: int, tokens: int = options.chunk_size) -> Budget:
        buffers = footprint.expert_buffers(tokens, teams, threads)
        buffers += footprint.dense_buffers(
            tokens, min(context, options.kv_tokens or context), threads
        )
        if options.backend == "reference":  # it holds no weights
            return Budget(hardware.available, 0, 0, buffers)
        if with_card and options.gpu_prefill_threshold != 0:
            buffers += ring_bytes(footprint.model)
        dense = footprint.embedding + (0 if with_card else footprint.dense)
        return Budget(hardware.available, dense, footprint.experts(teams), buffers)

    def with_cache(host: Budget, tokens: int, bound: float = inf) -> Budget:
        spare = min((host.free - host.total) * CACHE_SHARE, bound - host.total)
        pages = min(_pages(options.kv_tokens or tokens), int(spare) // page)
        return host if with_card else replace(host, cache=page * max(pages, _least_pages(options)))

    # A node is worth more than a long context, so nodes need room only for a modest cache.
    topology = hardware.topology
    modest = with_cache(
        budget(options.pools or len(topology.nodes), topology.threads), min(context, AMPLE_TOKENS)
    )
    teams = choose_teams(hardware, options, modest.total, SPARE_CORES if with_card else 0, notes)
    shape = len(teams), sum(len(team.cpus) for team in teams)
    limits = (room(hardware, node) * len(teams) // count for node, count in shares(teams).items())
    host = with_cache(budget(*shape), max(2 * context, AMPLE_TOKENS), min(limits, default=inf))
    if host.total > host.free:
        lean = budget(*shape, tokens=min(PAGE, options.chunk_size))
        raise _host_refusal(footprint, host, lean, 0 if with_card else page, len(teams))
    return teams, host, host.cache // page


def _host_refusal(
    footprint: Footprint, host: Budget, lean: Budget, page: int, teams: int
) -> KtError:
    spare = host.free - (host.total - host.cache)
    int4 = footprint.recoded(expert="int4")
    saved = host.experts - int4.experts(teams)
    if page and spare >= page:
        way = f"Only {spare // page * PAGE:,} tokens of cache fit: lower --context or --kv-tokens"
    elif lean.total + page <= host.free:
        way = f"The weights fit: lower --chunk-size, to {PAGE} if need be"
    elif spare + saved >= page:
        way = f"Converted with --to amxint4, it needs {gigabytes(host.total - saved)} and fits"
    else:
        weights = int4.embedding + int4.dense + int4.experts()
        billions = max(0, host.free - lean.buffers) / 1e9 * 8 / 4.5
        way = (
            f"As amxint4 its weights take {gigabytes(weights)}. Free some memory, or choose a "
            f"model of under {billions:,.0f} billion parameters"
        )
    return KtError(_shortage("on the host", host, way))


def _shortage(where: str, budget: Budget, way_out: str) -> str:
    return (
        f"Not enough memory {where}: {gigabytes(budget.free)} is free, and "
        f"{gigabytes(budget.total)} is needed ({budget}). {way_out}."
    )
