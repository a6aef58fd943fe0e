"""An exported folder is the same model in plain transformers."""

import json
import os
import stat
import subprocess
import sys

import pytest
import torch
import transformers
import zoo
from transformer_lens.model_bridge import TransformerBridge

import lens_arith as la
from lens_arith.models.loading import build
from lens_arith.models.spec import Architecture
from lens_arith.models.text import TextFormat

PROMPT = "2*(3-(4+5))="
OUTSIDE = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer

found = []
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(sys.argv[1], return_tensors="pt")
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0])
    found.append([model(**inputs).logits.tolist(), text])
assert "lens_arith" not in sys.modules
print(json.dumps(found))
"""


@torch.no_grad()
def test_shipped_models_give_their_logits_in_a_process_without_this_package(tmp_path):
    names = ["pilot", "pilot-v2", "step-free", "step-free-v2", "pilot-mamba"]
    models = {name: la.load(name) for name in names}
    folders = [la.export(model, tmp_path / name) for name, model in models.items()]
    command = [sys.executable, "-c", OUTSIDE, PROMPT, *folders]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for model, (logits, text) in zip(models.values(), json.loads(output), strict=True):
        torch.testing.assert_close(torch.tensor(logits), model(PROMPT).cpu(), atol=1e-4, rtol=0)
        assert text == f"<BOS>{PROMPT}{la.generate(model, PROMPT)[0]}<EOS>"


@torch.no_grad()
@pytest.mark.parametrize("rope", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_heads_neurons_and_the_stream_keep_their_places(tmp_path, rope, tied):
    model = zoo.native(use_rope=rope, tie_weights=tied)
    for name, weight in model.named_parameters():
        weight += 0 if name == "unembed.b_U" else 0.2 * torch.randn_like(weight)
    logits, ours = model.run_with_cache(PROMPT)
    exported, theirs = la.load(la.export(model, tmp_path), device="cpu").run_with_cache(PROMPT)
    torch.testing.assert_close(exported, logits, atol=1e-4, rtol=0)
    for kind in "z", "pattern", "post", "resid_mid":
        torch.testing.assert_close(theirs[kind, 2], ours[kind, 2], atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_bridge_opens_the_exported_pilot(tmp_path, pilot):
    bridge = TransformerBridge.boot_transformers(str(la.export(pilot, tmp_path)), device="cpu")
    torch.testing.assert_close(bridge(pilot.to_tokens(PROMPT)), pilot(PROMPT), atol=1e-4, rtol=0)


def test_the_tokenizer_spells_text_as_the_model_reads_it(tmp_path):
    text = TextFormat(bos="<BOS>", eos="<EOS>", spacing="+-", separator=" = ")
    model = build(zoo.native().spec.but(text=text))
    tokenizer = transformers.AutoTokenizer.from_pretrained(la.export(model, tmp_path))
    for prompt in "1+-2=", "(1 -2)+3 = ":
        assert tokenizer(prompt)["input_ids"] == model.to_tokens(prompt)[0].tolist()


def test_nothing_is_overwritten_and_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        folder = la.export(zoo.small("native"), tmp_path / "new" / "folder")
    finally:
        os.umask(before)
    files = {file: file.read_bytes() for file in folder.iterdir()}
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
    for taken in folder, folder / "config.json":
        with pytest.raises(la.InputError, match="overwrites nothing"):
            la.export(zoo.native(seed=1), taken)
    assert files == {file: file.read_bytes() for file in folder.iterdir()}


def test_what_no_stock_architecture_holds_is_refused_by_name(tmp_path):
    hooked, biased = zoo.native(), zoo.native()
    hooked.add_hook("hook_embed", lambda x, hook: 2 * x)
    biased.b_U.data[3] = 1
    masked = build(biased.spec.but(architecture=Architecture(kind="masked", num_layers=1)))
    for model, cause in [
        (zoo.small("native-gated"), "ffn_type='swiglu'"),
        (zoo.small("lstm"), "kind='lstm'"),
        (masked, "kind='masked'"),
        (zoo.small("gpt2"), "gpt2 is not one"),
        (hooked, "hooks or modules of yours"),
        (biased, "its logits would change"),
    ]:
        with pytest.raises(la.InputError, match=cause):
            la.export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
