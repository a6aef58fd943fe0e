"""What the explorer shows is what the analyses give, and what hooks on the bare model do."""

import json
import math

import pytest
import torch
import zoo
from clicking import (
    TASK,
    ablate,
    act,
    lens,
    output,
    patched,
    patched_by_api,
    probabilities,
    repeated,
    select,
    shown,
    text,
)

import lens_arith as la
from lens_arith.models.loading import runner_for

CLEAN, CORRUPTED = zoo.PROBLEMS[:2]
FAMILIES = ["native", "stock-attention-only", "gpt2", "gemma2", "bert", "dream", "mamba", "mamba2"]


def close(values):
    return pytest.approx(values, rel=2e-3)


def columns(view):
    return [column["title"] for column in shown(view).select(".la-part")]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_lens_and_the_map_are_the_apis(name):
    model = zoo.small(name)
    view = la.explore(model, CLEAN, corrupted=CORRUPTED, max_new_tokens=3)
    page, api = shown(view), repeated(model, view)
    assert [p for row in lens(page).values() for p in row] == close(probabilities(api["lens"]))
    whole = la.patch(model, CLEAN, CORRUPTED, site=api["patched"].provenance["settings"]["site"])
    wanted = patched_by_api(api["patched"]) | patched_by_api(whole)
    assert patched(page) == pytest.approx(wanted, abs=2e-3, rel=2e-3)
    for column in columns(view)[0], columns(view)[-1]:
        assert act(view, select(view, column)).select(".la-attention, .la-neuron")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *zip(FAMILIES, ["zero", "mean", "position_mean", "resample"] * 2, strict=True),
        ("native", "corrupted"),
    ],
)
def test_clicks_ablate_as_the_api_does(name, method):
    model, second = zoo.small(name), CORRUPTED if method == "corrupted" else None
    options = {"corrupted": second, "reference": zoo.PROBLEMS, "max_new_tokens": 3}
    view = la.explore(model, CLEAN, **options)
    first, *_, last = columns(view)
    page = act(view, ["method", method], ablate(view, first), ablate(view, last, 8))
    assert [site.positions for site in view.components] == [None, (8,)]
    ablated = repeated(model, view)["ablated"]
    assert output(page) == close(probabilities(ablated))
    assert lens(page)["Unedited"] == close(probabilities(ablated, "baseline"))
    assert output(page) != close(lens(page)["Unedited"])


@pytest.mark.parametrize("method", ["zero", "mean", "position_mean", "resample"])
def test_the_map_says_what_each_click_would_cost(pilot, method):
    reference = la.tasks.template("{a}*{b}=", dict.fromkeys("ab", range(4, 8))).examples()
    view = la.explore(pilot, "7*8=", reference=reference, method=method)
    page = shown(view)
    costs, unedited = patched(page, "costs"), math.prod(output(page))
    wanted = patched_by_api(
        repeated(pilot, view)["each"],
        lambda row: math.exp(row["baseline"]) - math.exp(row["value"]),
    )
    assert {spot: costs[spot] for spot in wanted} == pytest.approx(wanted, abs=1e-3)
    assert max(wanted.values()) > 0.5
    clicked = math.prod(output(act(view, ablate(view, "MLP 2"))))
    assert costs["MLP 2", None] == pytest.approx(unedited - clicked, abs=2e-3)


def test_it_writes_what_the_bare_model_does_without_that_head():
    view = la.explore(zoo.small("gpt2"), CLEAN, max_new_tokens=5)
    before, page = view.answer, act(view, ablate(view, "head 0.1"), ablate(view, "head 0.2"))
    bare, ids, chances = zoo.raw("gpt2"), [1, *map(zoo.VOCAB.index, CLEAN.prompt)], []
    with torch.no_grad():
        bare.transformer.h[0].attn.c_proj.weight[6:18] = 0
        for _ in range(5):
            chance, token = bare(torch.tensor([ids])).logits[0, -1].softmax(-1).max(-1)
            ids, chances = [*ids, int(token)], [*chances, float(chance)]
    assert view.answer == "".join(zoo.VOCAB[token] for token in ids[-5:]) != before
    written = [float(own.text) for own in page.select(".la-chip small")]
    assert written == pytest.approx(chances, abs=1e-3)


@pytest.mark.parametrize("name", ["native", "gemma2", "mamba", "mamba2", "qwen3_5"])
def test_what_it_writes_from_a_kept_prompt_is_what_whole_passes_write(name):
    model = zoo.small(name)
    view = la.explore(model, CLEAN, max_new_tokens=5, method="zero")
    part = columns(view)[0]
    page = act(view, ablate(view, part, 2), ablate(view, part, 8))
    (site,) = view.components

    def zero(value, hook):
        edited = value.clone()
        for at in (at for at in site.positions if at < value.shape[1]):
            edited[(slice(None), at, *([] if site.head is None else [site.head]))] = 0
        return edited

    ids, chances = model.to_tokens(CLEAN.prompt), []
    hooks = [(runner_for(model).hook_name(site), zero)]
    for _ in page.select(".la-chip"):
        chance, token = model.run_with_hooks(ids, fwd_hooks=hooks)[0, -1].softmax(-1).max(-1)
        ids, chances = torch.cat([ids, token.view(1, 1)], 1), [*chances, chance.item()]
    shown_chances = [float(own["title"].split()[1]) for own in page.select(".la-chip")]
    assert len(chances) > 2 and not view.answer.startswith(CLEAN.answer)
    assert shown_chances == close(chances)


def test_it_stops_at_any_end_token_of_the_generation_config():
    bare = zoo.raw("gpt2")
    bare.generation_config.eos_token_id = None
    model = la.wrap(bare, vocab=zoo.VOCAB, bos="<BOS>")
    first, _, _ = text(shown(la.explore(model, CLEAN, max_new_tokens=3)), ".la-chip code").split()
    bare.generation_config.eos_token_id = [0, zoo.VOCAB.index(first)]
    view = la.explore(model, CLEAN, max_new_tokens=3)
    assert (view.answer, text(shown(view), ".la-chip code")) == ("", first)


def test_a_prompt_with_no_known_answer_follows_the_models_own():
    model = zoo.small("gpt2")
    view = la.explore(model, "1+1=")
    assert [view.answer] == la.generate(model, ["1+1="], max_new_tokens=3)
    assert "The right answer" not in text(shown(view), ".la-verdict")


@pytest.mark.parametrize(
    ("second", "metric"), [("(1+1)*4=", "log_prob"), ("(3+2)*5=", "logit_diff")]
)
def test_answers_of_unequal_length_are_patched_by_log_probability(pilot, second, metric):
    view = la.explore(pilot, "(3+4)*5=", template=TASK)
    page, result = act(view, ["corrupted", second]), repeated(pilot, view)["patched"]
    assert result.provenance["settings"]["metric"] == metric
    by_token = {spot: value for spot, value in patched(page).items() if spot[1] is not None}
    assert by_token == pytest.approx(patched_by_api(result), abs=1e-3)


def test_a_head_shows_its_pattern_under_the_ablation(pilot):
    view = la.explore(pilot, "(3+4)*5=", template=TASK, method="zero")
    page = act(view, ablate(view, "MLP 0"), select(view, "head 1.2"))
    drawn = json.loads(page.select_one(".la-attention")["data-drawn"])
    with pilot.hooks([("blocks.0.hook_mlp_out", lambda value, hook: 0 * value)]):
        wanted = pilot.run_with_cache("(3+4)*5=35")[1]["pattern", 1][0, 2]
    assert drawn["tokens"] == ["<BOS>", *"(3+4)*5=35"]
    assert torch.allclose(torch.tensor(drawn["attention"]), wanted, atol=1e-4)


def test_an_mlp_shows_its_top_neurons_with_their_grids_and_rules(pilot):
    task = la.tasks.template("({a}+{b})*5=", dict.fromkeys("ab", range(1, 10)))
    view = la.explore(pilot, "(3+4)*5=", template=task, select=la.Site("mlp_out", 0, positions="b"))
    page, study = shown(view), view._session.state.study
    levels = pilot.run_with_cache("(3+4)*5=")[1]["post", 0][0, 4]
    top = levels.abs().topk(6).indices.tolist()
    assert text(page, ".la-neuron strong:first-child:has(+ span), .la-level") == " ".join(
        f"Neuron {neuron} {levels[neuron]:.2f}" for neuron in top
    )
    site = la.Site("neuron", 0, neuron=top[0])
    grid = la.grid(pilot, task.examples(), site=site, x="a", y="b", positions="b").table
    wanted = grid.pivot(index="b", columns="a", values="value").to_numpy()
    assert study.grid(top[0]).to_numpy() == pytest.approx(wanted, abs=1e-4)
    assert len(page.select(".la-neuron img")) == 6


def test_a_neurons_rule_is_the_apis(pilot):
    view = la.explore(pilot, "(3+4)*5=", template=TASK, select=la.Site("mlp_out", 3))
    top = list(view._session.state.neurons)
    rules = la.neuron_rules(pilot, TASK.examples(), layers=3, neurons=top).table
    accepted = rules.set_index("neuron").loc[top].query("accepted")["rule"].tolist()
    assert [own.text for own in shown(view).select(".la-rule strong")] == accepted != []
