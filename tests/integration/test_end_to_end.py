"""The comparisons that the README promises."""

import torch
from helpers import where

from paritylab import compare
from paritylab.engines import FSDP2
from paritylab.examples import gpt


def test_dropout_under_another_split_names_the_like_for_like_reference():
    reference = gpt(dropout=0.1)
    result = compare(reference, reference.replace(engine=FSDP2(world_size=2)), 2, device="cpu")
    assert where(result) == (0, "forward", "blocks.0.drop")
    assert "DDP(world_size=2)" in result.first.advice


def test_padded_batches_weighed_by_rows_name_loss_weight():
    # The built-in text differs between releases of Python. On some, the halves' first losses happen to be equal.
    def data(step):
        tokens = torch.randint(256, (8, 33))
        padding = torch.arange(32) >= torch.arange(4, 33, 4)[:, None]
        return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:].masked_fill(padding, -100)}

    reference = gpt(padded=True).replace(data=data, loss_weight="rows")
    result = compare(reference, reference.replace(microbatches=2), 2)
    assert where(result) == (0, "loss", "loss")
    assert "loss_weight" in result.first.advice
