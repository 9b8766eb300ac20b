"""A language model's cache grows in the device's memory, and each token is one graph."""

import os

import numpy as np
import pytest

from docc.errors import OutOfRangeError
from docc.runtime import Generator, GraphExecutor

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))


def exported(target, folder, **options):
    """For the CPU too. It gives eager's logits for 80 tokens, and those."""
    from docc.pytorch import export_generator

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": None}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (1, 80))
    targets = ["sequential", f"{target.name}:{target.gpu.name}"]
    export_generator(model, folder, 80, targets=targets, **options)
    return model(ids).logits[0].detach().numpy(), ids.numpy()


def counts(stand_in):
    names = "launches", "graph_launches", "bytes_in", "bytes_out", "waits"
    return np.array([getattr(stand_in.panel, name) if stand_in else 0 for name in names])


def test_a_generator_agrees_with_eager_and_launches_one_graph_a_token(target, _driver, tmp_path):
    expected, ids = exported(target, tmp_path)
    run = GraphExecutor(tmp_path, "cpu")
    run(ids[:, :2])
    run.to(target.name)
    with pytest.raises(OutOfRangeError, match="token 50 at position 0"):
        run(np.array([[50]]))

    def check(session, start, stop):
        (logits,) = session(ids[:, start:stop])
        np.testing.assert_allclose(logits[0], expected[stop - 1], atol=1e-4, rtol=0)

    for start, stop in ((2, 3), (3, 6), (6, 74), (74, 75)):
        check(run, start, stop)
    before = counts(_driver)
    for start in range(75, 80):
        check(run, start, start + 1)
    # The host waits for the token to arrive, for the graph, and for the logits.
    assert not _driver or [*counts(_driver) - before] == [0, 5, 5 * 8, 5 * 50 * 4, 5 * 3]
    check(session := run.session(), 0, 1)
    check(session.copy(), 1, 2)


@pytest.mark.parametrize("spec", [os.environ.get("DOCC_TEST_GPU", "cuda:sm_90")])
def test_a_quantised_generator_gives_the_tokens_of_the_cpu(target, _driver, tmp_path):
    _, ids = exported(target, tmp_path, quantize="int4")
    on_cpu, on_gpu = (
        iter(
            Generator(tmp_path, device).generate(
                ids[0, :9].tolist(), max_new_tokens=12, temperature=0
            )
        )
        for device in ("cpu", target.name)
    )
    tokens, before = [next(on_gpu) for _ in range(4)], counts(_driver)
    tokens += [next(on_gpu) for _ in range(7)]
    assert not _driver or [*counts(_driver) - before] == [0, 7, 7 * 8, 7 * 50 * 4, 7 * 3]
    assert [*tokens, *on_gpu] == [*on_cpu]
