"""A language model's cache grows in the device's memory."""

import numpy as np
import pytest

from docc.errors import OutOfRangeError
from docc.runtime import GraphExecutor


def test_a_generator_goes_on_after_a_move_and_a_bad_token(target, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from docc.pytorch import export_generator

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (1, 24))
    expected, ids = model(ids).logits[0].detach().numpy(), ids.numpy()
    targets = ["sequential", f"{target.name}:{target.gpu.name}"]
    run = GraphExecutor(export_generator(model, tmp_path, 24, targets=targets), "cpu")
    run(ids[:, :2])
    run.to(target.name)
    with pytest.raises(OutOfRangeError, match="token 50 at position 0"):
        run(np.array([[50]]))
    for start, stop in ((2, 3), (3, 4), (4, 5), (5, 23), (23, 24)):
        (logits,) = run(ids[:, start:stop])
        np.testing.assert_allclose(logits[0], expected[stop - 1], atol=1e-4, rtol=0)
    session = run.session()
    np.testing.assert_allclose(session(ids[:, :1])[0][0], expected[0], atol=1e-4, rtol=0)
    np.testing.assert_allclose(session.copy()(ids[:, 1:2])[0][0], expected[1], atol=1e-4, rtol=0)
