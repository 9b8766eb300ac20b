"""Tracing for an export changes PyTorch for a while. Other threads must not notice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import docc.pytorch


def test_eager_calls_go_on_as_ever(as_module, exported):
    lstm, x, results = nn.LSTM(4, 4), torch.randn(3, 2, 4), []
    packed = rnn.pack_padded_sequence(x, [3, 2])

    def elsewhere():
        torch.manual_seed(1)
        drawn = torch.rand(2, generator=torch.default_generator)
        return drawn, rnn.pad_packed_sequence(lstm(packed)[0]), type(x.ndim) is int

    def traced(x):
        results.append(pool.submit(elsewhere).result())
        return torch.rand(int(x.shape[0]))

    with ThreadPoolExecutor(1) as pool:
        run = exported(as_module(traced), x, dynamic_shapes=({0: Dim("rows", min=2)},))
    assert len(results) > 1 and run(torch.ones(5, 2, 4))[0].shape == (5,)
    torch.testing.assert_close(results, [elsewhere()] * len(results))


def test_tracing_takes_turns(as_module, tmp_path):
    entered, others = threading.Event(), []

    def second(x):
        entered.set()
        return x + 1

    def first(x):
        others.append(pool.submit(docc.pytorch.compile, as_module(second), ones))
        assert not entered.wait(0.5)
        return x * 2

    ones = torch.ones(2)
    with ThreadPoolExecutor(1) as pool:
        docc.pytorch.export(as_module(first), ones, tmp_path)
    assert others[0].result()(ones).tolist() == [2, 2]
