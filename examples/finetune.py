"""Fine-tune a language model on packed text, with anyattn as its attention.

    python examples/finetune.py                  # on the documentation that ships with Python
    python examples/finetune.py notes.txt        # on your UTF-8 text; blank lines separate its documents
    python examples/finetune.py --compare        # beside eager attention on the same documents, one by one

Each step is one row of documents laid end to end: no padding, and no document sees another. It needs transformers.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import anyattn

Documents = list[list[int]]
Batches = list[tuple[dict[str, Any], float]]  # a model's inputs, and their share of the row's loss


def read_documents(path: Path | None) -> list[str]:
    if path is None:
        return list(dict.fromkeys(paragraphs("\n\n".join(topics.values()))))  # the topics overlap
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text (byte {error.start}: {error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise SystemExit(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return paragraphs(text)


def paragraphs(text: str) -> list[str]:
    return [paragraph.strip() for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def rows(documents: Documents, tokens: int) -> Iterator[Documents]:
    """Endless passes over the documents in rows of exactly `tokens`. What does not fit goes on in the next."""
    row, room = [], tokens
    for epoch in itertools.count():
        for document in random.Random(epoch).sample(documents, len(documents)):
            while document:
                row.append(document[:room])
                document, room = document[room:], room - len(row[-1])
                if room == 0:
                    yield row
                    row, room = [], tokens


def packed(row: Documents) -> Batches:
    return [(DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": ids} for ids in row]), 1.0)]


def one_by_one(row: Documents) -> Batches:
    targets = sum(len(ids) - 1 for ids in row)
    singles = [torch.tensor([ids]) for ids in row if len(ids) > 1]
    return [({"input_ids": ids, "labels": ids}, (ids.numel() - 1) / targets) for ids in singles]


class Run:
    """A model, its optimizer and its way of taking a row."""

    def __init__(self, model: Any, batches: Callable[[Documents], Batches], learning_rate: float) -> None:
        self.model, self.batches = model, batches
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)

    def __call__(self, row: Documents, train: bool) -> float:
        self.model.train(train)
        device, total = self.model.device, 0.0
        half = device.type == "cuda" and torch.cuda.is_bf16_supported()
        for batch, share in self.batches(row):
            inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
            with torch.set_grad_enabled(train), torch.autocast(device.type, torch.bfloat16, enabled=half):
                loss = self.model(**inputs, use_cache=False).loss * share
            if train:
                loss.backward()
            total += loss.item()
        if train:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return total


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, help="in each step (default: 8192 on a GPU, 512 on a CPU)")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="default: %(default)s")
    parser.add_argument("--compare", action="store_true", help="also train a copy with eager attention")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="a new or empty folder for the trained model")
    options = parser.parse_args(arguments)
    if options.tokens is None:
        options.tokens = 8192 if torch.cuda.is_available() else 512
    if options.steps < 1 or options.tokens < 2 or not options.learning_rate > 0:
        parser.error("--steps must be 1 or more, --tokens 2 or more, and --learning-rate positive")
    if options.save is not None:
        try:
            options.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {options.save}: {error.strerror}")
        if any(options.save.iterdir()):
            parser.error(f"{options.save} is not empty; --save overwrites nothing")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    texts = read_documents(options.text)
    if len(texts) < 2:
        raise SystemExit(f"{options.text} needs 2 or more documents, with blank lines between; it has {len(texts)}")

    anyattn.patch("transformers")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, attn_implementation="anyattn")
    except OSError as error:
        raise SystemExit(f"cannot load {options.model}: {error}") from None
    model.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    runs = {"anyattn": Run(model, packed, options.learning_rate)}
    if options.compare:
        twin = copy.deepcopy(model)
        twin.set_attn_implementation("eager")
        runs["eager"] = Run(twin, one_by_one, options.learning_rate)

    # Text that spells a special token stays text.
    encoded = tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
    longest, ending = min(options.tokens, model.config.max_position_embeddings), [tokenizer.eos_token_id]
    random.Random(0).shuffle(encoded)
    cut = max(1, len(encoded) // 10)
    held_out, training = (
        [(ids + ending)[at : at + longest] for ids in part for at in range(0, len(ids), longest)]
        for part in (encoded[:cut], encoded[cut:])
    )
    unseen = next(rows(held_out, options.tokens))
    print(f"{len(texts)} documents, {sum(map(len, encoded))} tokens; {options.tokens} a step on {model.device}")
    print(f"{'loss':<16}{'documents':>10}{''.join(f'{name:>10}' for name in runs)}{'seconds':>10}")

    def report(label: str, row: Documents, train: bool) -> None:
        start = time.perf_counter()
        losses = "".join(f"{run(row, train):>10.5f}" for run in runs.values())
        print(f"{label:<16}{len(row):>10}{losses}{time.perf_counter() - start:>10.2f}", flush=True)

    report("held out, before", unseen, train=False)
    for step, row in zip(range(1, options.steps + 1), rows(training, options.tokens)):
        report(f"step {step}", row, train=True)
    report("held out, after", unseen, train=False)
    if options.save is not None:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
