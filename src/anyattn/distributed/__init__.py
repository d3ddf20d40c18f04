"""Attention over a sequence that is sharded across `torch.distributed` ranks."""

from anyattn.distributed.decoding import sharded_decode
from anyattn.distributed.ring import ring_attention
from anyattn.distributed.sharding import gather, shard

__all__ = ["gather", "ring_attention", "shard", "sharded_decode"]
