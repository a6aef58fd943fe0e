"""What every row of the table must do, with small random weights and with real ones."""

import pytest
import torch
import zoo

import lens_arith as la
from lens_arith.models.adapters.families import FAMILIES
from lens_arith.models.loading import runner_for

TEXTS = ["3+4=7, 5+1=", "1+1="]


@pytest.fixture(scope="module", params=[*zoo.CONFIGS, *zoo.WITH_VISION, *zoo.REAL])
def model(request):
    return zoo.real(request.param) if "/" in request.param else zoo.small(request.param)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_near(ours, theirs, tolerance=1e-5):
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def test_the_suite_covers_every_row():
    assert {name for name, row in FAMILIES.items() if row.verified} <= {
        *zoo.CONFIGS,
        *zoo.WITH_VISION,
    }


def test_logits_equal_the_unwrapped_models(model):
    tokens, mask = model.to_tokens(TEXTS[0]), {}
    if model.family is FAMILIES["dream"]:  # Its own code is Qwen2 with nothing masked.
        mask = {"attention_mask": torch.zeros(1, 1, tokens.shape[1], tokens.shape[1])}
    own = la.unwrap(model)(tokens, **mask).logits
    runner = runner_for(model)
    assert runner.plain
    assert_near(model(tokens), own)
    assert_near(model(tokens[0]), own)
    assert_near(model.run_with_cache(tokens)[0], own)
    assert_near(runner.unembed(runner.run(tokens, keep=2)), own[:, -2:])


def test_every_hook_fires_in_transformerlens_shapes(model):
    tokens, cfg = model.to_tokens([TEXTS[0]] * 2), model.cfg
    _, cache = model.run_with_cache(tokens)
    assert set(cache.keys()) == set(model.hook_dict)
    batch, pos = tokens.shape
    runner = runner_for(model)
    for layer, own in enumerate(model.anatomy):
        shapes = {k: (pos, runner.count(k, layer), own.d_head) for k in ("q", "k", "v", "head")}
        shapes |= {"neuron": (pos, runner.count("neuron", layer)), "resid_post": (pos, cfg.d_model)}
        shapes |= {"pattern": (cfg.n_heads, pos, pos), "router": (pos, 5)}
        for kind, layout in own.sites.items():
            shape = cache[layout.name(layer)].shape
            assert shape[0] == batch and shape[layout.position_axis] == pos
            assert kind not in shapes or shape[1:] == shapes[kind]
    if "q" in model.sites:
        first = runner.layers_with("q")[0]
        assert cache["q", first].shape[2:] == (cfg.n_heads, cfg.d_head)
        assert cache["k", first].shape[2] == cfg.n_key_value_heads


def test_identity_edits_change_nothing_and_real_ones_reach_every_row(model):
    tokens = model.to_tokens([TEXTS[0]] * 2)
    plain = model(tokens)
    assert_near(
        model.run_with_hooks(tokens, fwd_hooks=[(lambda _: True, lambda x, hook: x.clone())]), plain
    )

    def in_place(x, hook):
        x[..., 0] = 2.0
        x[..., 1] *= 0.5

    for name in (n for n in model.hook_dict if n.startswith(("hook_", "blocks.1."))):
        edited = model.run_with_hooks(tokens, fwd_hooks=[(name, in_place)])
        assert (edited - plain).abs().amax((1, 2)).min() > 1e-3, name


def test_the_residual_stream_adds_up(model):
    _, cache = model.run_with_cache(TEXTS[0])
    for layer, block in enumerate(model.layers):
        at = {
            kind: cache[layout.name(layer)] for kind, layout in model.anatomy[layer].sites.items()
        }
        stream = at["resid_pre"] + at.get("attn_out", at.get("mixer_out"))
        if "resid_mid" in at:
            assert_near(stream, at["resid_mid"])
        if model.family is FAMILIES["bert"]:
            stream = block.attention.output.LayerNorm(stream)
        if model.family.adds_up:
            assert_near(stream + at.get("mlp_out", 0), at["resid_post"])
        if layer + 1 < model.cfg.n_layers:
            assert_near(
                runner_for(model).leaving(layer, at["resid_post"]), cache["resid_pre", layer + 1]
            )


def test_an_edit_of_resid_mid_reaches_the_skip_connection(model):
    if "resid_mid" not in model.sites:
        with pytest.raises(la.InputError, match="no site 'resid_mid'.*resid_pre"):
            la.ablate(model, ["1+1="], site="resid_mid", metric="kl")
        return
    with model.hooks([("blocks.0.hook_resid_mid", lambda x, hook: torch.zeros_like(x))]):
        _, cache = model.run_with_cache(TEXTS[0])
    post = cache["resid_post", 0]
    if getattr(model.layers[0], "hidden_size_per_layer_input", 0):  # It reads the token again.
        post = cache["mlp_out", 0]
    assert_near(post, post[:, :1].expand_as(post))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(model, side):
    alone, together = model(TEXTS[1]), model(TEXTS, padding_side=side)[1:]
    length = alone.shape[1]
    assert_near(together[:, :length] if side == "right" else together[:, -length:], alone, 2e-5)


def test_misspellings_raise_and_leave_nothing_attached(model):
    def broken(x, hook):
        raise KeyError("mine")

    with pytest.raises(la.InputError, match="Did you mean 'blocks.0.hook_resid_post'"):
        model.run_with_hooks("1+1=", fwd_hooks=[("blocks.0.hook_resid_pots", broken)])
    with pytest.raises(la.InputError, match="Unknown hook"):
        model.run_with_cache("1+1=", names_filter="blocks.0.hook_resid_pots")
    with pytest.raises(TypeError, match="atention_mask"):
        model("1+1=", atention_mask=None)
    with pytest.raises(KeyError, match="mine"):
        model.run_with_hooks("1+1=", fwd_hooks=[("blocks.1.hook_resid_post", broken)])
    assert runner_for(model).plain
    assert la.unwrap(model).config._attn_implementation != "lens_arith"


def test_zeroing_a_head_equals_zeroing_its_output_weights(model):
    if "head" not in model.sites:
        with pytest.raises(la.InputError, match="no site 'head'.*ssm_state"):
            la.ablate(model, ["1+1="], metric="kl")
        return
    example = la.Example("3+4=", "7")
    ablated = la.ablate(model, example, layers=1, heads=3, method="zero", metric="log_prob")
    out = model.layers[1].get_submodule(model.anatomy[1].out)
    weight = out.weight.T if isinstance(out, torch.nn.Linear) else out.weight
    rows = weight[3 * model.anatomy[1].d_head : 4 * model.anatomy[1].d_head]
    saved = rows.clone()
    rows.zero_()
    expected = la.evaluate(model, example, metric="log_prob").table["value"][0]
    rows.copy_(saved)
    assert abs(ablated.table["effect"][0]) > 1e-4
    assert ablated.table["value"][0] == pytest.approx(
        expected, abs=1e-4 if model.cfg.d_model < 100 else 5e-3
    )


def test_every_analysis_runs(model):
    prompts = ["1+1=", "(3+4)*5="]
    singly = [la.generate(model, p, max_new_tokens=2)[0] for p in prompts]
    assert la.generate(model, prompts, max_new_tokens=2) == singly
    clean, corrupted = [la.Example("3+4=", "7")], [la.Example("3+5=", "8")]
    patched = la.patch(model, clean, corrupted, site="resid_post", layers=model.cfg.n_layers - 1)
    assert patched.table["value"][0] == pytest.approx(1, abs=5e-3)
    examples = [la.Example(f"{n}+1=", labels={"odd": n % 2}) for n in range(12)]
    probed = la.probe(
        model, examples[:8], examples[8:], label="odd", layers=0, untrained=model.cfg.d_model < 100
    )
    assert probed.probes[0].coef_.shape == (1, model.cfg.d_model)
    view = la.attention(model, TEXTS[0], layers=1)
    if model.family is FAMILIES["gpt_oss"]:  # Its sinks take the rest.
        assert (view.patterns.sum(-1) < 1).all()
    else:
        assert view.patterns.sum(-1) == pytest.approx(1, abs=1e-4)
    assert (view.patterns[:, 0, 1:] == 0).all() == view.causal
