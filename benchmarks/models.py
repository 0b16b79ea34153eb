"""Unchanged models with and without `tbekit.torch.enabled()`: `python -m benchmarks.models`.

It downloads the models from the Hugging Face hub, and fails if a prediction or a logit differs.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from skimage import data
from torch.overrides import TorchFunctionMode

import tbekit.torch
from tbekit.torch.takeover import MATCHES

GPT, VIT = "distilbert/distilgpt2", "google/vit-base-patch16-224"
ROUNDS = 3
TOLERANCE = 1e-4  # of the largest logit
TEXT = (
    "The river had risen in the night, and by morning the lower road was under water. We took "
    "the path over the hill instead, which added two hours to the journey but gave us a view of "
    "the whole valley. In the next town the market was open as usual, and nobody spoke of it. "
)
BATCHES_AND_TOKENS = ((1, 1), (1, 7), (3, 33), (8, 50), (2, 128), (1, 401))
BATCHES_AND_PIXELS = ((1, 224), (3, 224), (2, 160), (1, 288))

Inputs = Iterator[tuple[str, dict[str, Any]]]


def texts() -> Inputs:
    """Batches whose later rows are shorter, and padded."""
    tokens = transformers.AutoTokenizer.from_pretrained(GPT)(TEXT * 10, return_tensors="pt")
    for batch, length in BATCHES_AND_TOKENS:
        ids = tokens.input_ids[0, : batch * length].view(batch, length)
        mask = torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
        yield f"{batch} x {length} tokens", {"input_ids": ids, "attention_mask": mask.long()}


def pictures() -> Inputs:
    processor = transformers.ViTImageProcessorPil.from_pretrained(VIT)
    photographs = [data.chelsea(), data.coffee(), data.astronaut()]
    for batch, side in BATCHES_AND_PIXELS:
        size = {"height": side, "width": side}
        pixels = processor(photographs[:batch], size=size, return_tensors="pt")
        yield f"{batch} x {side}² pixels", {**pixels, "interpolate_pos_encoding": True}


MODELS = {
    "gpt": (transformers.AutoModelForCausalLM, GPT, "eager", texts),
    "vit": (transformers.AutoModelForImageClassification, VIT, "sdpa", pictures),
    "vit-eager": (transformers.AutoModelForImageClassification, VIT, "eager", pictures),
}


class Stopwatch(TorchFunctionMode):
    """Times each call that tbekit could take over, whoever computes it."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **kwargs or {})
        if func in MATCHES:
            self.seconds.append(time.perf_counter() - start)
        return result


class Times(NamedTuple):
    calls: float
    whole: float


def timed(model: Any, inputs: dict[str, Any], context: Any) -> Times:
    start = time.perf_counter()
    with context(), Stopwatch() as watch:
        model(**inputs)
    return Times(sum(watch.seconds), time.perf_counter() - start)


def row(model: Any, inputs: dict[str, Any]) -> list[str]:
    theirs = model(**inputs).logits
    with tbekit.torch.enabled() as taken, Stopwatch() as seen:
        ours = model(**inputs).logits
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not (error <= TOLERANCE and torch.equal(ours.argmax(-1), theirs.argmax(-1))):
        raise SystemExit(f"the predictions differ, or the logits do, by {error:.1e} of the largest")
    contexts = contextlib.nullcontext, tbekit.torch.enabled
    rounds = [[timed(model, inputs, context) for context in contexts] for _ in range(ROUNDS)]
    before, after = (
        Times(*map(min, zip(*side, strict=True))) for side in zip(*rounds, strict=True)
    )
    names = ", ".join(f"{count} {name}" for name, count in taken.calls.most_common())
    return [
        f"{error:.0e}",
        f"{taken.count} of {len(seen.seconds)}: {names}",
        f"{before.calls * 1e3:.2f} → {after.calls * 1e3:.2f}",
        f"{before.whole * 1e3:.0f} → {after.whole * 1e3:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    names = parser.parse_args().models
    print("| Model | Input | Logit error | Calls taken over | Those calls, ms | Whole model, ms |")
    print("|---" * 6 + "|")
    for name in names:
        kind, source, attention, batches = MODELS[name]
        model = kind.from_pretrained(source, attn_implementation=attention)
        for label, inputs in batches():
            with torch.inference_mode():
                print(f"| {' | '.join([name, label, *row(model, inputs)])} |", flush=True)


if __name__ == "__main__":
    main()
