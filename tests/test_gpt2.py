"""`examples/gpt2.py` against GPT-2 in NumPy, with no cache, scan or batch."""

import importlib.util

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import effects as fx
from tests.helpers import ROOT, assert_same

pytestmark = pytest.mark.usefixtures("default_types", "optimised")


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("gpt2", ROOT / "examples/gpt2.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def reference(tensors, tokens, before_block=lambda layer, x: x):
    def affine(x, name, multiply=np.matmul):
        return multiply(x, tensors[f"transformer.{name}.weight"]) + tensors[f"transformer.{name}.bias"]

    def norm(x, name):
        return affine((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5), name, np.multiply)

    x = tensors["transformer.wte.weight"][tokens] + tensors["transformer.wpe.weight"][: len(tokens)]
    for layer in range(sum(name.endswith("ln_1.bias") for name in tensors)):
        x = before_block(layer, x)
        heads = np.split(affine(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn"), 3 * x.shape[1] // 64, axis=1)
        qs, ks, vs = np.split(np.array(heads), 3)
        weights = softmax(np.where(np.tri(len(x)), qs @ ks.mT / 8, -np.inf), -1)
        x = x + affine(np.hstack(weights @ vs), f"h.{layer}.attn.c_proj")
        h = affine(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + affine(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), f"h.{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ tensors["transformer.wte.weight"].T


def greedy(tensors, text, stop, length):
    text = [*text, int(reference(tensors, text)[-1].argmax())]
    return text if text[-1] == stop or len(text) == length else greedy(tensors, text, stop, length)


@pytest.fixture(scope="module")
def tensors():
    rng, width = np.random.default_rng(0), 128
    shapes = {"wte.weight": (50, width), "wpe.weight": (32, width), "ln_f.weight": (width,), "ln_f.bias": (width,)}
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 2), "mlp.c_proj": (2, 1)}
    for layer in range(2):
        for name, factors in (sizes | {"ln_1": (1,), "ln_2": (1,)}).items():
            shape = tuple(width * factor for factor in factors)
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    return {
        f"transformer.{name}": rng.normal("ln" in name and "weight" in name, 0.2, shape).astype("f4")
        for name, shape in shapes.items()
    }


def test_logits(example, tensors):
    logits, _ = fx.with_state(example.gpt2).jit()(example.as_slots(tensors), np.arange(9))
    assert_same(logits, reference(tensors, np.arange(9)), atol=1e-3)


def test_each_sequence_stops_at_its_own_token(example, tensors):
    prompts = [[1, 2, 3], [4], [5, 6, 7, 8, 9]]
    unstopped = [greedy(tensors, prompt, -1, example.LENGTH) for prompt in prompts]
    stops = [unstopped[0][4], unstopped[1][12], -1]
    want = [greedy(tensors, *pair, example.LENGTH) for pair in zip(prompts, stops, strict=True)]
    assert example.generate(example.as_slots(tensors), prompts, stops) == want
    assert len(set(map(len, want))) == 3


@pytest.mark.sweep
def test_patching(example, tensors):
    clean, corrupted, seen = np.array([1, 2, 3]), np.array([1, 7, 3]), []
    reference(tensors, clean, lambda _, x: seen.append(x) or x)

    def lead(layer, position):
        is_patched = lambda here: (here == layer) & (np.arange(3) == position)[:, None]
        logits = reference(tensors, corrupted, lambda here, x: np.where(is_patched(here), seen[here], x))
        return logits[-1, 4] - logits[-1, 5]

    want = np.array([[lead(layer, position) for position in range(3)] for layer in range(2)])
    assert_same(example.patch_each(example.as_slots(tensors), clean, corrupted, [4, 5]), want, atol=1e-3)


@pytest.mark.sweep
def test_lora_learns_and_equals_the_merged_weights(example, tensors):
    tokens, saved, merged = np.arange(8), example.as_slots(tensors), dict(tensors)
    state = example.fine_tune(saved, tokens)
    assert all(state[name] is saved[name] for name in saved)
    for name in "c_attn", "c_proj":
        down, up = (np.asarray(state[f"params/h/attn/{name}/weight_lora_{part}"]) for part in ("down", "up"))
        for layer, change in enumerate(down @ up):
            merged[key] = tensors[key := f"transformer.h.{layer}.attn.{name}.weight"] + change
    logits, _ = fx.with_state(example.with_lora(example.gpt2))(state, tokens)
    assert_same(logits, reference(merged, tokens), atol=1e-3)
    loss = lambda weights: -log_softmax(reference(weights, tokens), 1)[tokens[:-1], tokens[1:]].mean()
    assert loss(merged) < loss(tensors) / 4


@pytest.mark.pretrained
def test_the_pretrained_model(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    example.main()
    tensors, tokenizer = example.load()
    text = greedy(tensors, list(tokenizer.encode("Alan Turing was").ids), tokenizer.encode(".").ids[0], example.LENGTH)
    printed = capsys.readouterr().out
    assert tokenizer.decode(text) in printed and "keeps its state in slots" in printed
    logits, _ = fx.with_state(example.gpt2).jit()(example.as_slots(tensors), np.array(text))
    assert_same(logits, reference(tensors, text), atol=2e-3)
