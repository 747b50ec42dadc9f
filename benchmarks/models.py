"""Unedited transformers and diffusers models with random weights, under `anyattn.patch` and without it.

The two take turns, and each figure is the median of the rounds. A training step is forward and backward, in bfloat16
autocast on a GPU. Results are compared without dropout. The exit status is 1 if a model fails, if its results
differ, or if anyattn did not serve all of its attention.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.metadata
import importlib.util
import statistics
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

import anyattn
from anyattn import _dispatch
from anyattn._bench.timing import wall_time
from anyattn._cli import shape
from anyattn.compat import _tally

LIMITS = {torch.bfloat16: 0.05, torch.float32: 1e-4}  # of the difference between the two runs
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class Case(NamedTuple):
    model: Any
    run: Callable[[], Any]
    difference: Callable[[Any, Any], float]  # between two results of `run`, anyattn's first
    repeats: int = 5  # runs in one turn


class Failure(Exception):
    """The times would mean nothing."""


def distance(ours: Sequence[Tensor], stock: Sequence[Tensor]) -> float:
    """Relative L2."""
    found, right = (torch.cat([tensor.flatten() for tensor in each]).float() for each in (ours, stock))
    return float((found - right).norm() / right.norm())


def training(model: Any, dtype: torch.dtype, **batch: Tensor) -> Case:
    def step() -> tuple[Tensor, ...]:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = model(**batch).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    return Case(model.train(), step, distance)


def vit(tiny: bool, dtype: torch.dtype) -> Case:
    """A training step of ViT-B/16 on 128 images."""
    import transformers

    batch, size = (2, 48) if tiny else (128, 224)
    config = transformers.ViTConfig(image_size=size, num_labels=1000, **(TINY if tiny else {}))
    images, labels = torch.randn(batch, 3, size, size), torch.randint(1000, (batch,))
    return training(transformers.ViTForImageClassification(config), dtype, pixel_values=images, labels=labels)


def bert(tiny: bool, dtype: torch.dtype) -> Case:
    """A training step of BERT-base, with its dropout, on 64 texts of 256 to 512 tokens that are padded to 512."""
    import transformers

    batch, length = (3, 16) if tiny else (64, 512)
    config = transformers.BertConfig(num_labels=100, **(TINY if tiny else {}))
    keep = (torch.arange(length) < torch.linspace(length // 2, length, batch)[:, None]).long()
    ids, labels = torch.randint(1, config.vocab_size, (batch, length)) * keep, torch.randint(100, (batch,))
    model = transformers.BertForSequenceClassification(config)
    return training(model, dtype, input_ids=ids, attention_mask=keep, labels=labels)


def flux(tiny: bool, dtype: torch.dtype) -> Case:
    """A denoising step of FLUX.1, cut to 6 of its 57 blocks, on 1024 x 1024 pixels and 512 tokens of text."""
    from diffusers import FluxTransformer2DModel

    side, words, heads, layers = (2, 3, 1, 1) if tiny else (64, 512, 24, 2)
    model = FluxTransformer2DModel(num_layers=layers, num_single_layers=2 * layers, num_attention_heads=heads)
    config, steps = model.config, torch.arange(float(side))
    inputs = {
        "hidden_states": torch.randn(1, side * side, config.in_channels, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, words, config.joint_attention_dim, dtype=dtype),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim, dtype=dtype),
        "timestep": torch.tensor([0.5], dtype=dtype),
        "img_ids": torch.cartesian_prod(torch.zeros(1), steps, steps),
        "txt_ids": torch.zeros(words, 3),
    }

    @torch.no_grad()
    def step() -> tuple[Tensor, ...]:
        return model(**inputs, return_dict=False)

    return Case(torch.nn.Module.to(model, dtype).eval(), step, distance)  # diffusers' own `to` warns of any cast


def llama(tiny: bool, dtype: torch.dtype) -> Case:
    """`generate_batch` with the layers of Llama 3.2 1B: 32 tokens for each of 32 prompts of 64 to 512."""
    import transformers

    count, longest, tokens = (3, 16, 3) if tiny else (32, 512, 32)
    full = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    config = transformers.LlamaConfig(num_key_value_heads=1 if tiny else 8, **(TINY if tiny else full))
    model = transformers.LlamaForCausalLM(config).to(dtype).eval()
    lengths = torch.linspace(longest // 8, longest, count).int().tolist()
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in lengths]
    settings = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=4 * count, max_batch_tokens=4 * longest)

    def generate() -> list[list[int]]:
        found = model.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
        answers = [each.generated_tokens for each in found.values()]
        if [len(answer) for answer in answers] != [tokens] * count:  # it logs its errors, and returns
            raise Failure("generate_batch did not finish")
        return answers

    @torch.no_grad()
    def difference(*runs: list[list[int]]) -> float:
        """Rounding can break a tie and so change a text. Each token's logit is compared with the best one there."""
        chosen, best = [], []
        for prompt, answer in (pair for answers in runs for pair in zip(prompts, answers)):
            ids = torch.tensor(prompt + answer, device=model.device)
            logits = model(ids[None, :-1], logits_to_keep=tokens, use_cache=False).logits[0]
            chosen.append(logits.gather(1, ids[-tokens:, None]))
            best.append(logits.amax(1))
        return distance(chosen, best)

    return Case(model, generate, difference, repeats=1)


MODELS = {
    "vit": ("transformers", vit),
    "bert": ("transformers", bert),
    "flux": ("diffusers", flux),
    "llama": ("transformers", llama),
}


@contextlib.contextmanager
def patched(model: Any, library: str) -> Iterator[None]:
    """diffusers calls torch's SDPA. A transformers model that is already built must be told."""
    with anyattn.patch("sdpa" if library == "diffusers" else library), contextlib.ExitStack() as scope:
        if library == "transformers":
            scope.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("anyattn")
        yield


def measure(case: Case, library: str, device: torch.device, dtype: torch.dtype, rounds: int) -> str:
    backends: Counter[str] = Counter()

    def turn(ours: bool, action: Callable[[], Any]) -> Any:
        served, left = _dispatch.served.copy(), _tally.left.copy()
        with patched(case.model, library) if ours else contextlib.nullcontext():
            result = action()
        served, left = _dispatch.served - served, _tally.left - left
        if left or bool(served) != ours:
            raise Failure(", ".join(left) or ("anyattn served no call" if ours else "anyattn served the stock run"))
        backends.update(served)
        return result

    def milliseconds() -> float:
        return 1e3 * wall_time(lambda: [case.run() and None for _ in range(case.repeats)], device) / case.repeats

    trains = case.model.training
    case.model.eval()
    difference = case.difference(turn(True, case.run), turn(False, case.run))
    if not difference <= LIMITS[dtype]:
        raise Failure(f"the results differ by {difference:.1e}, and {LIMITS[dtype]:g} is allowed")
    case.model.train(trains)
    times: dict[bool, list[float]] = {False: [], True: []}
    for ours in times if trains else ():  # dropout has kernels of its own to compile
        turn(ours, case.run)
    for number in range(rounds):
        for ours in sorted(times, reverse=number % 2 == 1):
            times[ours].append(turn(ours, milliseconds))
    stock, anyattns = map(statistics.median, times.values())
    return f"{stock:10.2f}{anyattns:12.2f}{stock / anyattns:8.2f}{difference:12.1e}  {'+'.join(backends)}"


def main(words: Sequence[str] | None = None) -> int:
    listed = "\n".join(f"{name:7}{build.__doc__}" for name, (_, build) in MODELS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listed, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(MODELS)} (all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=("full", "tiny"), help="full on a GPU, otherwise tiny")
    parser.add_argument("--rounds", type=shape.count, default=3)
    given = parser.parse_args(words)
    if unknown := [name for name in given.names if name not in MODELS]:
        parser.error(f"no model is named {', '.join(unknown)}; there are {', '.join(MODELS)}")
    device = torch.device(given.device)
    gpu = device.type == "cuda"
    size, dtype = given.size or ("full" if gpu else "tiny"), torch.bfloat16 if gpu else torch.float32
    present = [name for name in ("torch", "transformers", "diffusers") if importlib.util.find_spec(name)]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in present)
    print(f"{torch.cuda.get_device_name(device) if gpu else device}, {size} size, {dtype}, {versions}")
    print(f"{'':7}{'stock ms':>10}{'anyattn ms':>12}{'speed':>8}{'difference':>12}  backends", flush=True)
    status = 0
    for name in given.names or MODELS:
        library, build = MODELS[name]
        line = f"skipped: {library} is not installed"
        if library in present:
            try:
                torch.manual_seed(0)
                with device:
                    case = build(size == "tiny", dtype)
                gc.freeze()  # or the collection that ends each `generate_batch` would walk every imported module
                line = measure(case, library, device, dtype, given.rounds)
            except Exception as error:  # the other models still run
                if not isinstance(error, Failure):
                    traceback.print_exc()
                line, status = f"failed: {error}", 1
            finally:
                gc.unfreeze()
        print(f"{name:7}{line}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
