"""The encoder and the kernels of each quantized codec of `ktformats.codecs`, by its name."""

from ktkernels.codecs import fp4, int4, int8, trellis

CODEC_KERNELS = {
    each.codec.name: each for each in (int4.KERNELS, int8.KERNELS, *fp4.KERNELS, *trellis.KERNELS)
}
