"""HSTU layers and jagged helpers for torchrec models. They need neither torchrec nor fbgemm."""

from hstu_ops.modules._attention import HSTUAttention
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.modules._jagged import join_sequences, take_last, take_targets
from hstu_ops.modules._layer import HSTULayer
from hstu_ops.modules._stack import HSTUStack

__all__ = ["HSTUAttention", "HSTUConfig", "HSTULayer", "HSTUStack", "join_sequences", "take_last", "take_targets"]
