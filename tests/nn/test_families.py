"""Tiny random Hugging Face models: the probe of padded batches equals hooks on one input at a time."""

import re
import zlib
from pathlib import Path

import matplotlib.pyplot as plt
import peft
import pytest
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import torchid

# Every size is 8, so that no axis can be told by its length.
N, SIZE = 19, 8
TEXT = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": SIZE, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = STACK | {"intermediate_size": SIZE}
TWO_STACKS = {"d_model": SIZE, "decoder_start_token_id": 1} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 2, "ffn_dim": SIZE}.items()
}
T5 = {"d_model": SIZE, "d_kv": 4, "d_ff": SIZE, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, **STACK))


def with_peft(task):
    config = peft.LoraConfig(task_type=task, r=2, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2(), config)


def text(name="input_ids", n_tokens=SIZE):
    return lambda row: {name: torch.randint(3, 200, (n_tokens - row % 5,))}


def array(name, *shape):
    return lambda row: {name: torch.randn(shape)}


# The model, its inputs, and the names of its blocks.
FAMILIES = {
    "GPT-2": (gpt2, [text()], r"transformer\.h\.\d"),
    "Llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**TEXT, **WIDE)), [text()], r"layers\.\d"),
    "BERT": (lambda: hf.BertModel(hf.BertConfig(**TEXT, **WIDE)), [text()], r"encoder\.layer\.\d"),
    "Mixtral": (
        lambda: hf.MixtralModel(hf.MixtralConfig(**TEXT, **WIDE, num_key_value_heads=2, num_local_experts=3)),
        [text()],
        r"layers\.\d",
    ),
    "XLNet": (
        lambda: hf.XLNetModel(hf.XLNetConfig(**TEXT, d_model=SIZE, n_layer=2, n_head=2, d_inner=SIZE)),
        [text()],
        r"layer\.\d",
    ),
    "PEFT": (lambda: with_peft(None), [text()], r".*\.h\.\d"),
    "PEFT for a task": (lambda: with_peft("CAUSAL_LM"), [text()], r".*\.h\.\d"),
    "T5": (
        lambda: hf.T5Model(hf.T5Config(**TEXT, **T5)),
        [text(), lambda row: text("decoder_input_ids")(3 * row)],
        r"..coder\.block\.\d",
    ),
    "T5 with labels": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**TEXT, **T5)),
        [text(), lambda row: text("labels")(3 * row)],
        r"..coder\.block\.\d",
    ),
    "BART": (
        lambda: hf.BartModel(hf.BartConfig(**TEXT, **TWO_STACKS)),
        [text(), lambda row: text("decoder_input_ids")(3 * row)],
        r"..coder\.layers\.\d",
    ),
    "Whisper": (
        lambda: hf.WhisperModel(
            hf.WhisperConfig(**TEXT, **TWO_STACKS, num_mel_bins=SIZE, max_source_positions=SIZE)
        ),
        [array("input_features", SIZE, 2 * SIZE), text("decoder_input_ids")],
        r"..coder\.layers\.\d",
    ),
    "ViT": (
        lambda: hf.ViTModel(hf.ViTConfig(**WIDE, image_size=8, patch_size=4)),
        [array("pixel_values", 3, 8, 8)],
        r"(encoder\.)?layers?\.\d",
    ),
    "Swin": (
        lambda: hf.SwinModel(
            hf.SwinConfig(
                image_size=8, patch_size=1, embed_dim=SIZE, depths=[2, 1], num_heads=[2, 2], window_size=2
            )
        ),
        [array("pixel_values", 3, 8, 8)],
        r"encoder\.layers\.\d\.blocks\.\d",
    ),
    "ConvNeXt": (
        lambda: hf.ConvNextModel(
            hf.ConvNextConfig(
                patch_size=1,
                num_stages=2,
                hidden_sizes=[SIZE, SIZE],
                depths=[2, 1],
                layer_scale_init_value=1.0,
            )
        ),
        [array("pixel_values", 3, 8, 8)],
        r"encoder\.stages\.\d\.layers\.\d",
    ),
    "CLIP": (
        lambda: hf.CLIPModel(
            hf.CLIPConfig(text_config=TEXT | WIDE, vision_config=WIDE | {"image_size": 9, "patch_size": 3})
        ),
        [text(n_tokens=10), array("pixel_values", 3, 9, 9)],
        r"\w+_model\.encoder\.layers\.\d",
    ),
}


def make(family):
    build, makers, pattern = FAMILIES[family]
    model = build().eval()
    inputs = [{name: x for maker in makers for name, x in maker(row).items()} for row in range(N)]
    return model, inputs, [name for name, _ in model.named_modules() if re.fullmatch(pattern, name)]


def hooked(model, inputs, layers):
    """Each layer's outputs on the single inputs."""
    outputs = {layer: [] for layer in layers}
    handles = [
        model.get_submodule(layer).register_forward_hook(
            lambda _, __, output, own=own: own.append(output[0] if isinstance(output, tuple) else output)
        )
        for layer, own in outputs.items()
    ]
    with torch.no_grad():
        for one in inputs:
            model(**{name: value[None] for name, value in one.items()})
    for handle in handles:
        handle.remove()
    return outputs


def batches(inputs, size, side):
    for start in range(0, len(inputs), size):
        batch = {}
        for name in inputs[0]:
            rows = [one[name] for one in inputs[start : start + size]]
            batch[name] = pad_sequence(rows, True, -100 * (name == "labels"), side)
            if name.endswith("input_ids"):
                batch[name.replace("input_ids", "attention_mask")] = (batch[name] > 0).long()
        yield batch


def probe(model, data, layers=None, pooling="mean"):
    return torchid.probe(model, data, layers, pooling=pooling, estimator=len, n_splits=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_block_equals_a_hook_on_single_inputs(family):
    model, inputs, layers = make(family)
    tokens = {
        layer: [
            h[0].flatten(1).T if family == "ConvNeXt" else h[:, 0] if family == "XLNet" else h[0]
            for h in outputs
        ]
        for layer, outputs in hooked(model, inputs, layers).items()
    }
    assert len(layers) >= 2
    for size, side in [(SIZE, "left"), (SIZE, "right"), (N, "left")]:
        profile = probe(model, batches(inputs, size, side), pooling=["mean", "last"])
        assert set(profile.dimensions) == set(layers)
        for pooling, pool in [("mean", lambda h: h.mean(0)), ("last", lambda h: h[-1])]:
            expected = {layer: torch.stack(list(map(pool, tokens[layer]))) for layer in layers}
            torch.testing.assert_close(profile.activations(pooling), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "layer", "width"),
    [
        ("Swin", "encoder.layers.0.blocks.1.attention", SIZE),
        ("ConvNeXt", "encoder.stages.0.layers.0.pwconv2", SIZE),
        ("Mixtral", "layers.0.mlp.experts", SIZE),
    ],
)
def test_inner_modules_with_windows_channels_last_or_flat_tokens(family, layer, width):
    model, inputs, _ = make(family)
    expected = torch.stack([h.reshape(-1, width).mean(0) for h in hooked(model, inputs, [layer])[layer]])
    found = probe(model, batches(inputs, SIZE, "left"), layer)[layer].activations
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_prompt_that_the_model_adds_gets_the_longer_mask():
    model = peft.get_peft_model(
        gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    inputs, layer = [text()(row) for row in range(N)], "base_model.transformer.h.1"
    expected = torch.stack([h[0, -1] for h in hooked(model, inputs, [layer])[layer]])
    torch.testing.assert_close(
        probe(model, batches(inputs, SIZE, "right"), layer, "last")[layer].activations, expected
    )


def test_offloaded_weights(tmp_path):
    from accelerate import disk_offload

    model, inputs, _ = make("Llama")
    expected = probe(model, batches(inputs, SIZE, "left")).activations()
    disk_offload(model, tmp_path, "cpu", offload_buffers=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    torch.testing.assert_close(probe(model, batches(inputs, SIZE, "left")).activations(), expected)


def test_the_tutorial_runs_on_a_stand_in_for_its_model(tmp_path, monkeypatch):
    def tokenizer(texts, truncation, max_length):
        words = (text.split()[:max_length] for text in texts[:200])
        return {"input_ids": [[zlib.crc32(word.encode()) % 200 for word in own] for own in words]}

    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    monkeypatch.setattr(hf.AutoModel, "from_pretrained", lambda name: gpt2().transformer)
    page = (Path(__file__).parents[2] / "docs/tutorials/language-model.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"^```python.*?\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), {})
    plt.close("all")
    assert (tmp_path / "language-model.png").exists()
