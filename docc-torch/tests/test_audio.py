"""Complex numbers and Fourier transforms, as an audio model's front end uses them."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import docc.pytorch
from docc.errors import UnsupportedError
from docc.runtime import GraphExecutor


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", torch.rand(20, 201))

    def forward(self, audio):
        spectrum = torch.stft(audio, 400, 160, window=self.window, return_complex=True)
        return (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()


def test_a_mel_front_end_at_any_length(tmp_path):
    model, shapes = LogMel(), ({0: Dim("batch"), 1: Dim.DYNAMIC},)
    folder = docc.pytorch.export(model, torch.randn(2, 4000), tmp_path / "m", None, shapes)
    run = GraphExecutor(folder)
    run.set_output_type("torch")
    for audio in (torch.randn(1, 1000), torch.randn(3, 16001)):
        torch.testing.assert_close(run(audio), [model(audio)])


@pytest.mark.parametrize("length", [1, 67, 134, 8192])
def test_lengths_that_are_prime_or_factored_twice(compiled, length):
    def function(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum * 1j, length, norm="ortho")

    compiled(function).check(torch.randn(2, length))


def test_arithmetic(compiled):
    def function(x, y):
        a, b = torch.complex(x, y), torch.polar(y.abs(), x)
        both = torch.cat([a * b.conj() - 2, x + b / 3, torch.add(a, y, alpha=1 - 2j)]).t()
        return both, both.sum(1).angle(), both.mean([0]).real, b.conj().imag + 1, both[1:].conj()

    compiled(function, dynamic=True).check(torch.randn(3, 5), torch.randn(5))


def test_a_complex_output_is_refused_with_its_remedy(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    with pytest.raises(UnsupportedError, match="view_as_real"):
        docc.pytorch.export(Spectrum(), torch.randn(8), tmp_path)


def test_a_transform_of_a_length_that_varies(exported):
    class Smooth(nn.Module):
        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x) * 2, x.shape[1]), torch.fft.ifft(x).imag

    run = exported(Smooth(), torch.randn(2, 9), dynamic_shapes=[{1: Dim.AUTO(max=200)}])
    for x in torch.randn(2, 200).split([6, 67, 127], 1):
        torch.testing.assert_close(tuple(run(x)), Smooth()(x))
    with pytest.raises(UnsupportedError, match="varies beyond 1024"):
        exported(Smooth(), torch.randn(2, 9), dynamic_shapes=[{1: Dim.AUTO}])
