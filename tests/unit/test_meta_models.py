import pytest
import torch
from torch import nn

from paritylab import RecipeError
from paritylab._backends.in_process.building import build_model
from paritylab.examples import mlp


def built(make, device="meta"):
    def model():
        with torch.device(device):
            return make()

    torch.manual_seed(0)
    return build_model(mlp().replace(model=model))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.gain = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril(), persistent=False)
        self.table_of_positions = torch.arange(3.0)

    def init_weights(self):
        nn.init.constant_(self.table.weight, 0.5)
        self.gain.data.fill_(2)
        self.mask.fill_(True).tril_()
        self.table_of_positions = torch.arange(3.0)


def test_stock_layers_start_with_the_bits_that_their_constructors_give():
    def make():
        return nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 8))

    lazy, eager = built(make).state_dict(), built(make, "cpu").state_dict()
    assert list(lazy) == list(eager) and all(map(torch.equal, lazy.values(), eager.values()))


def test_the_models_own_initialisation_comes_last_and_ties_stay():
    model = built(lambda: nn.Sequential(Tied()))[0]
    assert model.head.weight is model.table.weight and model.head.weight.eq(0.5).all()
    assert model.gain.eq(2).all() and not model.gain.requires_grad
    assert model.mask.sum() == 6 and "mask" not in model.state_dict()


def test_an_initialiser_for_apply_runs_and_real_tensors_keep_their_values():
    class Partly(nn.Sequential):
        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.weight)

    pretrained = nn.Linear(2, 2)
    before = pretrained.weight.clone()
    model = built(lambda: Partly(pretrained, nn.Linear(2, 2)))
    assert torch.equal(model[0].weight, before) and not model[1].weight.any()


def test_whatever_stays_without_a_value_is_named():
    class Forgetful(Tied):
        init_weights = None

    with pytest.raises(RecipeError, match=r"nothing gives a value to gain, mask, table_of_positions\..*init_weights"):
        built(Forgetful)
