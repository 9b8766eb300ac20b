"""Hugging Face's mixtures of experts, exported in their default form."""

import pytest
import torch
import transformers

import docc.pytorch
from docc.runtime import GraphExecutor

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    "config",
    [
        transformers.MixtralConfig(**SIZES, num_local_experts=5),
        transformers.Qwen3MoeConfig(**SIZES, num_experts=5, moe_intermediate_size=16, head_dim=16),
    ],
    ids=["mixtral", "qwen3-moe"],
)
@torch.no_grad()
def test_a_generator_with_experts_agrees_with_eager(config, tmp_path):
    torch.manual_seed(0)
    config.initializer_range = 0.2
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(50, (1, 12))
    wanted = model.eval()(ids).logits
    session = GraphExecutor(docc.pytorch.export_generator(model, tmp_path, max_length=16)).session()
    for start, end in [(0, 9), (9, 10), (10, 12)]:
        (logits,) = session(ids[:, start:end].numpy())
        torch.testing.assert_close(torch.as_tensor(logits), wanted[:, end - 1], atol=1e-4, rtol=0)
