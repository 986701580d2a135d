"""The encoder and the kernels of each quantized codec of `ktformats.codecs`, by its name."""

from ktkernels.codecs import int4, int8

CODEC_KERNELS = {kernels.codec.name: kernels for kernels in (int4.KERNELS, int8.KERNELS)}
