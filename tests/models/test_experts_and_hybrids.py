"""A router's choice, and layers that differ within one model."""

import pytest
import torch
import zoo

import lens_arith as la
from lens_arith.models.loading import runner_for

TEXT = "3+4=7, 5+1="
EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "gemma4_text-experts"]
ROUTER = "blocks.1.mlp.hook_router"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def router_of(model):
    return model.layers[1].get_submodule(model.family.router)


@pytest.mark.parametrize("name", EXPERTS)
def test_the_router_site_holds_the_weights_that_the_model_chose(name):
    model, said = zoo.small(name), []
    with router_of(model).register_forward_hook(lambda _, __, out: said.append(out)):
        la.unwrap(model)(model.to_tokens(TEXT))
    _, weights, chosen = said[0]
    shown = model.run_with_cache(TEXT)[1][ROUTER][0]
    torch.testing.assert_close(shown.gather(1, chosen), weights)
    assert (shown.count_nonzero(1) == 2).all() and len(chosen.unique()) > 2
    read = la.activations(model, [TEXT], site="router", layers=1, positions=-1)
    torch.testing.assert_close(read.flatten(), shown[-1])


@pytest.mark.parametrize("name", EXPERTS)
def test_an_edit_of_the_router_runs_experts_that_were_not_chosen(name):
    model, mix = zoo.small(name), torch.tensor([0.5, 0.0, 0.2, 0.0, 0.3])

    def forced(_module, _inputs, out):
        rows = len(out[0])
        return out[0], mix[::2].expand(rows, 3), torch.tensor([0, 2, 4]).expand(rows, 3)

    with router_of(model).register_forward_hook(forced):
        expected = la.unwrap(model)(model.to_tokens(TEXT)).logits
    edited = model.run_with_hooks(TEXT, fwd_hooks=[(ROUTER, lambda x, hook: mix.expand_as(x))])
    torch.testing.assert_close(edited, expected)
    assert (edited - model(TEXT)).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("name", "site", "layers"),
    [
        ("qwen3_5_text", "pattern", [1]),
        ("qwen3_5_text", "ssm_state", [0, 2]),
        ("qwen3_moe", "router", [1, 2]),
        ("qwen3_moe", "neuron", [0]),
        ("gemma4_text", "k", [0, 1]),
    ],
)
def test_each_layer_offers_the_sites_that_it_has(name, site, layers):
    model, options = zoo.small(name), {"site": site, "method": "zero", "metric": "kl"}
    assert sorted(set(la.ablate(model, [TEXT], **options).table["layer"])) == layers
    absent = min({0, 1, 2} - {*layers})
    with pytest.raises(la.InputError, match=f"Layer {absent} has no site '{site}'.*{layers[-1]}"):
        la.ablate(model, [TEXT], layers=absent, **options)


def test_layers_differ_in_their_number_of_heads():
    model = zoo.small("qwen3_5_text")
    table = la.ablate(model, [TEXT], method="zero", metric="kl").table
    assert table.groupby("layer").size().tolist() == [6, 4, 6]
    with pytest.raises(la.InputError, match="heads 0 to 3 in layer 1"):
        runner_for(model).hook_name(la.Site("head", 1, head=5))


def test_a_delta_nets_state_is_transformers_own_and_an_edit_carries_forward():
    model = zoo.small("qwen3_5_text")
    tokens = model.to_tokens(TEXT)
    edited, last, stepped, state = zoo.with_state_edited(model, tokens, "past_key_values")
    near = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(edited[:, 5:], stepped[:, 5:], **near)
    torch.testing.assert_close(last.mT, state, **near)
    assert (edited - model(tokens))[:, 5].abs().max() > 1e-2
