"""Small random models from transformers, which must be installed."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from undivided.compat.transformers import register

register()
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 96, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def config_of(model_type, **fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **fields)


def pair(config, other="eager", build=transformers.AutoModel.from_config):
    """The same random model under our name and under another."""
    ours, theirs = (build(copy.deepcopy(config), attn_implementation=name).eval() for name in ("undivided", other))
    for parameter in ours.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
