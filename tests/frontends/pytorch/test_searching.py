"""Places in sorted rows, runs and bins."""

import math

import torch

import relayx
from tests.support.eager import Function, agree, refusal
from tests.support.loading import slow_on_relay


@slow_on_relay
def test_runs_and_bins():
    def count(x):
        ids = x.abs().long()
        runs = *torch.unique_consecutive(ids, True, True), torch.unique_consecutive(ids.view(-1, 2), dim=0)
        return *runs, torch.bincount(ids, minlength=3), torch.bincount(ids, x)

    model = relayx.compile(module := Function(count), (torch.zeros(12),))
    for x in (torch.zeros(12), torch.randn(12) * 2):
        agree(model, module, x)
    assert "write dim=1" in refusal(Function(lambda x: torch.unique_consecutive(x, dim=-1)), (torch.zeros(2, 3),))


def test_searches_with_ties_and_nan():
    constant = torch.tensor([-1, 0, 0, 2])

    def search(rows, x):
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows[1], x, side="right", out_int32=True),
            torch.searchsorted(rows.flip(1), x, sorter=torch.arange(4, -1, -1).repeat(2, 1)),
            torch.searchsorted(rows[0].clamp(-9, 9).long(), 0.5),
            torch.bucketize(x, rows[1]),
            torch.bucketize(x, constant),
            torch.bucketize(x, constant, right=True),
        )

    rows = torch.tensor([[-math.inf, 0, 0, 1, math.inf], [0, 1, 2, math.nan, math.nan]])
    x = torch.tensor([math.nan, -0.0, 1, 1.5, math.inf, -math.inf]).repeat(2, 1)
    agree(relayx.compile(module := Function(search), (rows, x)), module, rows, x)


def test_a_search_is_not_quadratic():
    module, inputs = Function(torch.searchsorted), (torch.randn(100_000).sort().values, torch.randn(50_000))
    agree(relayx.compile(module, inputs), module, *inputs)
