"""Rounding on an NVIDIA GPU: the experts' products, their covariances and the trellis search."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from ktconvert.calibration.device import CPU, Device
from ktconvert.calibration.rounding import covariances, factor, rotated, round_with_feedback
from ktconvert.mapping.recipe import can_calibrate
from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.codecs.trellis import TRELLISES
from ktformats.errors import KtError
from ktkernels.codecs.encoding import ORDER

MOST_LANES, LANE_BYTES = 12, 2 << 30  # a lane holds one large expert, with its covariances
PROBE_TOLERANCE = 1.2  # the two searches break ties differently, and feedback goes on from there

Lane = Callable[[], AbstractContextManager[object]]

log = logging.getLogger(__name__)


class Gpu(Device):
    """Several workers use it at once, each in a stream of its own."""

    def __init__(self, device: torch.device, lanes: list[Lane]) -> None:
        self._device, self._lanes = device, SimpleQueue[Lane]()
        for lane in lanes:
            self._lanes.put(lane)
        with suppress(ImportError):  # without Triton, the CPU searches
            from ktconvert.calibration.triton.trellis import round_block

            self._search, self.searches = round_block, {codec.name for codec in TRELLISES}

    @contextmanager
    def lane(self) -> Iterator[None]:
        lane = self._lanes.get()
        try:
            with lane():
                yield
        except RuntimeError as error:  # cuBLAS, too, may run out of memory
            raise KtError(
                f"Rounding on the GPU failed ({str(error).splitlines()[0]}). Run the same command "
                "with --device cpu, which goes on where this one stopped."
            ) from None
        finally:
            self._lanes.put(lane)

    def put(self, values: Tensor) -> Tensor:
        return values.to(self._device)

    def round_block(self, codec: Codec, aims: Tensor, carry: Tensor) -> Tensor:
        if codec.name in self.searches:
            return self._search(codec, aims, carry.contiguous())
        codes = super().round_block(codec, own := aims.cpu(), carry.cpu())
        aims.copy_(own)
        return codes


@contextmanager
def _in_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """What a job leaves on the GPU is finished, so that other streams may read it."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
    stream.synchronize()


def check_against_cpu(gpu: Device, codec: Codec) -> None:
    """Also compiles the search, before several threads would."""
    weights, inputs = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0))
    inputs = inputs.cumsum(1)  # so that they move together

    def miss(device: Device) -> Tensor:
        with device.lane():
            factors = [factor(each, 128) for each in covariances(device.put(inputs))]
            result = round_with_feedback(weights, factors, codec, device)
        values = codec.decode(torch.from_numpy(result.codes))[:, ORDER]
        errors = values * torch.from_numpy(result.scales)[:, None] - rotated(weights)
        return (rotated(inputs) @ errors.T).norm()

    if not miss(gpu) < PROBE_TOLERANCE * miss(CPU):
        raise KtError(f"it rounds to {codec.name} differently than the CPU")


def choose_device(name: str, codecs: Set[str], calibrating: bool, index: int | None) -> Device:
    """`name` is auto, cpu or cuda. Without an `index`, a GPU is that with the most free memory."""
    searched = codecs & {codec.name for codec in TRELLISES}
    if name == "cuda" and not (searched or calibrating):
        raise KtError("Only calibration and trellis formats use a GPU. Leave out --device.")
    # A GPU that leaves the rounding itself to the CPU would keep most of its workers waiting.
    if name == "cpu" or (name == "auto" and not (searched and torch.cuda.is_available())):
        return CPU
    try:
        if not torch.cuda.is_available():
            raise KtError("torch sees none")
        allowed = range(torch.cuda.device_count()) if index is None else [index]
        free, index = max((torch.cuda.mem_get_info(each)[0], each) for each in allowed)
        if free < 2 * LANE_BYTES:
            raise KtError(f"it has only {free / 1e9:.1f} GB free")
        streams = [torch.cuda.Stream(index) for _ in range(min(MOST_LANES, free // LANE_BYTES - 1))]
        gpu = Gpu(torch.device("cuda", index), [partial(_in_stream, each) for each in streams])
        if searched - gpu.searches:
            raise KtError("the trellis search needs Triton (pip install triton)")
        for codec in filter(can_calibrate, map(CODECS.__getitem__, sorted(codecs))):
            check_against_cpu(gpu, codec)
    except Exception as error:  # Triton and the driver have no one class for what they lack
        if name == "cuda":
            raise KtError(f"The GPU cannot be used: {error}. Give --device cpu.") from error
        log.warning("Rounding on the CPU, because the GPU cannot be used: %s.", error)
        return CPU
    log.info("Rounding on %s.", torch.cuda.get_device_name(index))
    return gpu
