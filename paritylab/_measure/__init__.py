"""Tensors to numbers: sums over shards, sketches and module traces."""

from paritylab._measure.anchored import AnchoredPass, AnchoredUpdate, Clipping, Variation
from paritylab._measure.derived import sketched
from paritylab._measure.measuring import Meter
from paritylab._measure.snapshot import Facts, Holding, Snapshot
from paritylab._measure.trace import ROOT, Trace, Tracer
