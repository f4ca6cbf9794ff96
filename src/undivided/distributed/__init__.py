"""Context parallelism: attention over a sequence that is spread over the ranks of a `torch.distributed` group."""

from undivided.distributed._api import attention, shard, unshard

__all__ = ["attention", "shard", "unshard"]
