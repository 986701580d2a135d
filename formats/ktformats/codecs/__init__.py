"""The formats that a pack can store a tensor in. The manifest names one for each."""

from ktformats.codecs import floats, fp4, int4, int8, trellis

_QUANTIZED = int4.INT4, int8.INT8, fp4.MXFP4, fp4.NVFP4, *trellis.TRELLISES
CODECS = {codec.name: codec for codec in (*_QUANTIZED, *floats.FLOATS, floats.FP8)}
