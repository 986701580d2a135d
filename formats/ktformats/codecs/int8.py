"""A byte for each weight, where 128 stands for zero. A line is 16 rows by 4 columns."""

from ktformats.codecs.codec import Codec

INT8 = Codec("int8", 8, error_bound=0.05, sketch_bound=0.10, usual_error=0.008, unit=2048)
