import pytest
import torch

from tokenport_server.decoder.low_rank import LayerHooks
from tokenport_server.weights.lora import LowRank


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2e-4), (torch.float16, 3e-5)], ids=str)
def test_a_light_adapter_keeps_its_effect_on_a_16_bit_layer_and_has_none_on_other_rows(dtype, size):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 1024)).to(dtype)
        x, a, b = (
            each.to(dtype) for each in (torch.randn(256, 64), torch.randn(4, 64) / 8, size * torch.randn(1024, 4))
        )
    hooks, before = LayerHooks(model), model(x)
    hooks.set_adapter(1, {"0": LowRank(a, b)})
    with hooks.applied([(slice(1, 256), 1)]):
        moved = (model(x) - before).float()
    term = x[1:].float() @ a.float().T @ b.float().T
    assert 0.95 < (moved[1:] * term).sum() / term.square().sum() < 1.05
    assert not moved[0].any()
