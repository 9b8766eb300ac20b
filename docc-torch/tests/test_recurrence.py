"""Recurrent layers are loops, so one library serves every length."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import docc.pytorch
from docc.errors import UnsupportedError
from docc.runtime import GraphExecutor

LENGTH, BATCH = Dim("length", max=500), Dim("batch")


def exported(model, inputs, shapes, folder):
    run = GraphExecutor(docc.pytorch.export(model, inputs, folder / "m", dynamic_shapes=shapes))
    run.set_output_type("torch")
    return run


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(6, 10, batch_first=True),
        lambda: nn.LSTM(6, 10, 2, bias=False, bidirectional=True, proj_size=4),
        lambda: nn.GRU(6, 10, 2, dropout=0.5, bidirectional=True, batch_first=True),
        lambda: nn.RNN(6, 10, nonlinearity="relu"),
    ],
)
def test_any_length_and_batch(make, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCC_DEBUG", "verify")
    model = make().eval()
    shapes = ({int(model.batch_first): LENGTH, int(not model.batch_first): BATCH},)
    run = exported(model, torch.randn(3, 5, 6), shapes, tmp_path)
    for shape in ((1, 1), (4, 1), (1, 9), (31, 7)):
        x = torch.randn(*shape, 6)
        torch.testing.assert_close(run(x), tree_leaves(model(x)))
    other = make().eval()
    run.load_params(other.state_dict())
    torch.testing.assert_close(run(x), tree_leaves(other(x)))


@pytest.mark.parametrize("length", [Dim("length", min=2, max=500), Dim.AUTO])
def test_an_lstm_whose_length_alone_varies(length, tmp_path):
    model = nn.LSTM(6, 10, batch_first=True)
    run = exported(model, torch.randn(1, 5, 6), ({1: length},), tmp_path)
    for x in torch.randn(1, 44, 6).split([4, 9, 31], 1):
        torch.testing.assert_close(run(x), tree_leaves(model(x)))


class Stream(nn.Module):
    """Keeps its state between calls, and has no batch."""

    def __init__(self):
        super().__init__()
        self.embed, self.layer, self.out = nn.Embedding(9, 6), nn.RNN(6, 10), nn.Embedding(2, 10)
        self.register_buffer("hidden", torch.randn(1, 10))

    def forward(self, ids):
        y, hidden = self.layer(self.embed(ids), self.hidden)
        self.hidden[0] = hidden[0]
        return y + self.out(ids // 4)


def test_a_state_that_outlives_a_failed_call(tmp_path):
    model = Stream()
    run = exported(model, torch.zeros(5, dtype=torch.int64), ({0: Dim.AUTO},), tmp_path)
    for length in (3, 1, 12):
        ids = torch.randint(8, (length,))
        with pytest.raises(IndexError):
            run(torch.tensor([1, 2, 8]))
        torch.testing.assert_close(run(ids), [model(ids)])


def test_dropout_in_training_mode_stays_with_pytorch(compiled, tmp_path):
    model, x = nn.GRU(6, 10, 2, dropout=0.5), torch.randn(5, 3, 6)
    with torch._dynamo.config.patch(allow_rnn=True), pytest.warns(match="dropout"):
        compiled(model, fallback="warn").check(x)
    with pytest.raises(UnsupportedError, match="dropout"):
        exported(model, x, None, tmp_path)


class Packed(nn.Module):
    """Works on the packed data between its layers."""

    def __init__(self, first, second, is_sorted):
        super().__init__()
        self.first, self.second, self.is_sorted = first, second, is_sorted

    def forward(self, x, lengths):
        packed, hidden = self.first(pack_padded_sequence(x, lengths, True, self.is_sorted))
        packed, last = self.second(packed._replace(data=packed.data - packed.data.mean(0)), hidden)
        longest, _ = pad_packed_sequence(packed, padding_value=-1.0)
        whole = pad_packed_sequence(packed, True, total_length=x.shape[1])
        return packed.data, packed.batch_sizes, longest.tanh().sum(2), whole, last


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Packed(*(nn.LSTM(6, 5, bidirectional=True, proj_size=3) for _ in "ab"), False),
        lambda: Packed(nn.GRU(6, 6, 2, batch_first=True), nn.RNN(6, 6, 2), True),
    ],
)
def test_packed_sequences_at_any_batch_and_length(make, tmp_path):
    model, shapes = make().eval(), ({0: BATCH, 1: LENGTH}, {0: BATCH})
    run = exported(model, (torch.randn(3, 5, 6), torch.tensor([5, 3, 2])), shapes, tmp_path)
    for steps, lengths in [(1, [1]), (4, [2]), (1, [1, 1]), (9, [3, 7, 1, 7]), (31, [30, 31])]:
        lengths = torch.tensor(sorted(lengths, reverse=True) if model.is_sorted else lengths)
        x = torch.randn(len(lengths), steps, 6)
        x[torch.arange(steps) >= lengths[:, None]] = torch.nan
        torch.testing.assert_close(run(x, lengths), tree_leaves(model(x, lengths)))
    for lengths in [[3, 0], [5, 2], *[[2, 3]] * model.is_sorted]:
        with pytest.raises(IndexError):
            run(torch.ones(2, 4, 6), torch.tensor(lengths))


def test_lengths_may_change_after_packing(as_module, tmp_path):
    def unpacked(x):
        packed = pack_padded_sequence(x, lengths := torch.arange(4, 0, -2))
        lengths -= 1
        return [*pad_packed_sequence(packed)]

    x = torch.randn(4, 2, 3)
    torch.testing.assert_close(exported(as_module(unpacked), x, None, tmp_path)(x), unpacked(x))


def test_a_sequence_that_was_packed_outside_is_refused(tmp_path):
    packed = pack_padded_sequence(torch.ones(3, 2, 6), [3, 2])
    with pytest.raises(UnsupportedError, match="made inside the model"):
        exported(nn.GRU(6, 4), (packed,), None, tmp_path)
