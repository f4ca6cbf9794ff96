"""Runs the real vLLM engine on the CPU, from the Python files of its wheel for GPUs.

Import this before vLLM, which reads the environment as it loads.
"""

import contextlib
import os

os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ |= {
    "TORCHDYNAMO_DISABLE": "1",  # the sampler compiles a few functions even in eager mode
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # which prepares its inputs with Triton kernels
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

import torch
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.cpu_worker import CPUWorker

HOPPER = DeviceCapability(9, 0)


# The wheel has no operators for the CPU. These are the ones that the engine cannot do without.
@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=(), schema="(int[] nodes) -> ()")
def _bind_memory(nodes):
    pass


@torch.library.custom_op("_C::greedy_argmax", mutates_args=())
def _argmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1)


@torch.library.custom_op("_C::compute_slot_mapping_kernel_impl", mutates_args=("slots",))
def _find_slots(
    offsets: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, slots: torch.Tensor, page: int
) -> None:
    rows = torch.repeat_interleave(offsets.diff())
    positions = positions[: len(rows)]
    slots[: len(rows)] = table[rows, positions // page] * page + positions % page


@torch.library.custom_op(
    "_C_cache_ops::concat_and_cache_mla",
    mutates_args=("cache",),
    schema="(Tensor latent, Tensor rotated, Tensor(a!) cache, Tensor slots, str dtype, Tensor scale, bool skip) -> ()",
)
def _write_latents(latent, rotated, cache, slots, dtype, scale, skip):
    assert dtype == "auto"
    page = cache.shape[1]
    cache[slots // page, slots % page] = torch.cat([latent, rotated], -1)


def _choose_as_on_a_gpu(cls, selected_backend, attn_selector_config, num_heads=None):
    """The CPU platform passes over the back end that the user names, and checks nothing."""
    backend = selected_backend.get_class()
    if reasons := backend.validate_configuration(device_capability=HOPPER, **attn_selector_config._asdict()):
        raise ValueError(f"{selected_backend.name} is refused: {reasons}")
    return selected_backend.get_path()


def _choose_prefill_as_on_a_gpu(cls, config):
    from vllm.config import get_current_vllm_config

    backend = get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
    assert not backend.validate_configuration(HOPPER, config)
    return backend


def _keep_the_scheduling(cls, config, update=CpuPlatform.check_and_update_config):
    """The CPU platform turns chunks and prefix hits off for a latent model."""
    scheduler, cache = config.scheduler_config, config.cache_config
    asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    update(config)
    scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked


CpuPlatform.get_attn_backend_cls = classmethod(_choose_as_on_a_gpu)
CpuPlatform.get_mla_prefill_backend_cls = classmethod(_choose_prefill_as_on_a_gpu)
CpuPlatform.check_and_update_config = classmethod(_keep_the_scheduling)


class Worker(CPUWorker):
    """Naming it makes a spawned worker import this module."""


_DEFAULTS = {
    "worker_cls": f"{__name__}.Worker",
    "attention_backend": "UNDIVIDED",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**27,
    "num_gpu_blocks_override": 40,
}


@contextlib.contextmanager
def engine(model, **options):
    llm = None
    try:
        llm = LLM(str(model), **_DEFAULTS | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
