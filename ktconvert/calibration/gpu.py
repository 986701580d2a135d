"""Rounding on an NVIDIA GPU: the experts' products, their covariances and the trellis search."""

import logging
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from ktconvert.calibration.device import CPU, Device
from ktconvert.calibration.rounding import covariances, factor, round_with_feedback
from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.codecs.trellis import TRELLISES
from ktformats.errors import KtError

MOST_LANES, LANE_BYTES = 12, 2 << 30  # a lane holds one large expert, with its covariances
PROBE_TOLERANCE = 0.1  # the two searches break ties differently, and feedback goes on from there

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
        except torch.OutOfMemoryError:
            raise KtError(
                "The GPU ran out of memory. Run the same command with --device cpu, which goes on "
                "where this one stopped."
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
    errors = []
    for device in (gpu, CPU):
        with device.lane():
            factors = [factor(each, 128) for each in covariances(device.put(inputs.cumsum(1)))]
            result = round_with_feedback(weights, factors, codec, device)
        errors += [result.error, codec.decode(torch.from_numpy(result.codes)).square().sum()]
    if not all(abs(own / cpu - 1) < PROBE_TOLERANCE for own, cpu in zip(errors, errors[2:])):
        raise KtError(f"it rounds to {codec.name} differently than the CPU")


def choose_device(name: str, codecs: Set[str]) -> Device:
    """`name` is auto, cpu or cuda. `codecs` are those that it will round to."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    try:
        if not torch.cuda.is_available():
            raise KtError("torch sees none")
        count = torch.cuda.device_count()
        free, index = max((torch.cuda.mem_get_info(each)[0], each) for each in range(count))
        if free < 2 * LANE_BYTES:
            raise KtError(f"it has only {free / 1e9:.1f} GB free")
        streams = [torch.cuda.Stream(index) for _ in range(min(MOST_LANES, free // LANE_BYTES - 1))]
        gpu = Gpu(torch.device("cuda", index), [partial(_in_stream, each) for each in streams])
        for codec in sorted(codecs):
            check_against_cpu(gpu, CODECS[codec])
    except Exception as error:  # Triton and the driver have no one class for what they lack
        if name == "cuda":
            raise KtError(f"The GPU cannot be used: {error}. Give --device cpu.") from error
        log.warning("Rounding on the CPU, because the GPU cannot be used: %s.", error)
        return CPU
    log.info("Rounding on %s.", torch.cuda.get_device_name(index))
    return gpu
