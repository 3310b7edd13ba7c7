"""Everything that was renamed between TVM 0.19 and 0.27, under one name each."""

import importlib.util

import tvm

HAS_RELAY = importlib.util.find_spec("tvm.relay") is not None
