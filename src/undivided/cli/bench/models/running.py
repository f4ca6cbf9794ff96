"""Building a model, switching its attention, and taking one step."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from undivided.cli.bench.models import caches
from undivided.cli.bench.models.cases import Batch, ModelCase
from undivided.cli.bench.steps import UnavailableError
from undivided.compat.torch import override_sdpa


@dataclass(frozen=True)
class Workload:
    """One model and one batch, which all contenders share."""

    case: ModelCase
    model: Any
    batch: Batch
    cache: Any = None  # that a decoding step continues

    @classmethod
    def build(cls, case: ModelCase, device: torch.device) -> "Workload":
        torch.manual_seed(0)
        with device:
            model = _from_timm(case) if case.model.from_timm else _from_transformers(case)
            workload = cls(case, model.to(device, getattr(torch, case.dtype)), case.model.draw(case))
        return workload._after_prompt() if case.task == "decode" else workload

    def _after_prompt(self) -> "Workload":
        prompt = self.batch["input_ids"]
        with self.using("undivided"):
            cache = caches.filled(self.model.eval(), prompt)
        return replace(self, batch={"input_ids": prompt[:, :1].contiguous()}, cache=cache)

    @contextlib.contextmanager
    def using(self, implementation: str) -> Iterator[None]:
        # In transformers 5.17, the call on T5 as a whole does not reach its encoder and its decoder.
        for module in self.model.modules():
            if hasattr(module, "set_attn_implementation"):
                module.set_attn_implementation(implementation)
        overrides = self.case.model.from_timm and implementation == "undivided"
        with override_sdpa() if overrides else contextlib.nullcontext():
            yield

    def step(self) -> Any:
        return self.generate() if self.case.task == "generate" else self.run_passes()

    def generate(self, **options: Any) -> Any:
        """Greedily, and with no token that could end it early."""
        return self.model.generate(
            **self.batch,
            max_new_tokens=self.case.new_tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            disable_compile=True,
            **options,
        )

    def run_passes(self) -> Tensor:
        """The forward, and in training the backward. Gives the logits, or the last states if there is no head."""
        trains = self.case.task == "train"
        cached = {} if self.cache is None else {"past_key_values": caches.forked(self.cache)}
        with torch.set_grad_enabled(trains):
            result = self.model(**self.batch, **cached)
        if isinstance(result, Tensor):
            output = result
        else:
            output = result["logits"] if "logits" in result else result["last_hidden_state"]
        if trains:
            self.model.zero_grad()
            loss = result["loss"] if "labels" in self.batch else _classification_loss(output)
            loss.backward()
        return output.detach()


def _classification_loss(output: Tensor) -> Tensor:
    """For a model without a loss of its own. In a sequence, the first token's state stands for the logits."""
    logits = output[:, 0] if output.ndim == 3 else output
    entries, classes = logits.shape
    return F.cross_entropy(logits, torch.arange(entries, device=logits.device) % classes)


def _from_timm(case: ModelCase) -> Any:
    if importlib.util.find_spec("timm") is None:
        raise UnavailableError("timm is not installed (`pip install timm`)")
    import timm

    timm.layers.set_fused_attn(True, experimental=True)  # Swin calls PyTorch's attention only as an experiment
    return timm.create_model(case.model.architecture, img_size=case.seq, **case.model.settings)


def _from_transformers(case: ModelCase) -> Any:
    import transformers

    from undivided.compat.transformers import register

    register()
    transformers.logging.set_verbosity_error()  # or its advice would be printed, and timed
    architecture = getattr(importlib.import_module(case.model.home), case.model.architecture)
    config = architecture.config_class
    config = config.sub_configs.get("vision_config", config)  # a vision tower may name its whole model's class
    return architecture(config(**case.model.settings, use_cache=case.task in ("generate", "decode")))
