"""Fourier transforms, complex numbers and random numbers."""

import numpy as np
import pytest
import torch
from torch import fft

import relayx
from tests.support.eager import Function, check_one_build
from tests.support.loading import refusal, slow_on_relay

WINDOW, TURNS = torch.hann_window(8), torch.polar(torch.ones(6), torch.arange(6.0))


def test_transforms():
    def transforms(x):
        spectrum = torch.stft(x, 8, 4, window=WINDOW, return_complex=True)
        results = [fft.rfft(x, 7, 0), fft.fftshift(fft.ifft2(x, norm="ortho")), fft.ihfft(x), spectrum]
        signals = [fft.irfft2(fft.rfft2(x) * 2j, (3, 9)), torch.istft(spectrum.conj(), 8, 4, window=WINDOW)]
        return [*map(torch.view_as_real, (y.resolve_conj() for y in results)), *signals]

    check_one_build(Function(transforms), (torch.randn(4, 12),))


def test_arithmetic_of_any_length():
    def arithmetic(x):
        z = torch.view_as_complex(x.reshape(-1, 6, 2)) * TURNS
        mixed = torch.zeros_like(z)
        mixed[:, :2] = (z @ TURNS.outer(TURNS)[:, :2] + 1j) / (z[:, 2:4] - x[:, :2])
        joined = torch.cat([torch.where(x[:, :6] > 0, mixed, z.exp()), x], 1)
        return joined.imag, joined.sum(0).real, (z * 1e25).abs() / 1e25, z.angle(), (z**5 + z**-2).imag

    check_one_build(Function(arithmetic), (torch.randn(4, 12),), (torch.randn(7, 12),), dynamic=[0])


def test_what_is_refused_of_complex_numbers():
    assert "torch.view_as_real" in refusal(Function(fft.fft), (torch.zeros(4),))
    assert "(tanh): this op on complex numbers" in refusal(
        Function(lambda x: fft.fft(x).tanh().real), (torch.zeros(4),)
    )


@slow_on_relay
def test_random_numbers_have_their_distributions():
    def draw(x, weights):
        numbers = torch.rand_like(x), torch.normal(x + 2, 3.0), torch.randint(-2, 5, x.shape), torch.bernoulli(x + 0.25)
        classes = torch.multinomial(weights, len(x), True), torch.multinomial(weights.expand(len(x), 3), 2)[:, 0]
        return *numbers, x.clone().exponential_(2), *classes, torch.randperm(len(x))

    torch.manual_seed(0)
    model = relayx.compile(Function(draw), feed := (torch.zeros(20000), torch.tensor([1.0, 0, 3])))
    for first, later, eager in zip(model(*feed), results := model(*feed), draw(*feed), strict=True):
        assert (first != later).any() and first.dtype == eager.numpy().dtype
        np.testing.assert_allclose(*((y.mean(), y.std()) for y in (first, eager.numpy())), atol=0.05 * first.std())
    assert sorted(results[-1]) == [*range(20000)]
    with pytest.raises(relayx.Error):
        model(feed[0], -feed[1])


def test_the_seed_at_the_load_decides_the_numbers():
    def drawn(seed):
        torch.manual_seed(seed)
        return relayx.compile(Function(torch.randn_like), (torch.zeros(4),))(torch.zeros(4)).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_a_model_that_seeds_the_generator_is_refused():
    def reseeding(x):
        torch.manual_seed(3)
        return x + torch.randn(2)

    assert "seeds torch's generator" in refusal(Function(reseeding), (reseeding(torch.zeros(2)),))
