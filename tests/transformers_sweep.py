"""Compares a tiny random model of every type in the installed transformers with its own eager attention.

    python tests/transformers_sweep.py --jobs 2 --log sweep.jsonl
    python tests/transformers_sweep.py --device cuda --sample 48 --seed 0 --jobs 12

Each model runs plain, padded, packed and cached, as far as it takes such input, and so does each tower inside it that
those runs did not reach. It does so under both of anyattn's names and under none. A type is listed as equal, not
served, wrong, or untested if no guess at its sizes and inputs runs with eager attention. The exit status is 1 if any
is wrong.
"""

import argparse
import contextlib
import inspect
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some default configs name a backbone on the Hub

import torch
import transformers

import anyattn
from anyattn import _dispatch
from anyattn.compat import _tally
from anyattn.compat.transformers._choice import obstacle
from harness import tiny_models

TOLERANCE = 2e-4  # relative L2, in float32
DOCUMENTS = [9, 1, 6, 3]
SECONDS = 60
ATTENTIONS = ("anyattn", "flash_anyattn", "default")


def compare(kind, device="cpu", attentions=ATTENTIONS):
    """The verdict on a model type, and its reason."""
    with anyattn.patch("transformers"), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            if (cls := tiny_models.model_class(kind)) is None:
                return "no model", "it is the config of a part of another"
        except ImportError as error:
            return "untested", _line(error)
        found = obstacle(cls, SimpleNamespace(sub_configs=transformers.CONFIG_MAPPING[kind].sub_configs), named=False)
        if found and not re.search("masking_utils|attn_implementation|AutoModel|[Bb]ackbone\\(", _source(cls)):
            return "not served", found.reason or "it has no attention"  # and no name could change what it does
        try:
            eager, runs = _runnable(kind, cls, device, thorough=not found)
        except Exception as error:
            if found and found.reason:
                return "not served", f"{found.reason} (not run)"
            return "untested", _line(error)
        left, served = Counter(_tally.left), sum(_dispatch.served.values())
        passed, faults, right = {}, [], {}
        for attention in attentions:
            try:
                torch.manual_seed(0)
                ours = tiny_models.build(cls, eager.unused_config, None if attention == "default" else attention)
                ours.to(device).load_state_dict(eager.state_dict())
            except Exception as error:
                if attention == "flash_anyattn" and isinstance(error, ValueError) and "Flash" in str(error):
                    passed["the model refuses any name with flash in it"] = True
                else:
                    faults.append(f"{attention}, building it: {_line(error)}")
                continue
            for name, arguments in runs:
                for case, run, *references in _cases(ours.get_submodule(name), eager.get_submodule(name), arguments):
                    case = f"{name} {case}".strip()
                    fault = _fault(run, right.setdefault(case, [cache(each) for each in references]))
                    if (
                        fault
                        and attention == "default"
                        and case in ("plain", "weights")
                        and _fault(run, [_as_sdpa(eager, arguments)]) == ""
                    ):
                        passed["plain with no name equals sdpa, which differs from eager"] = True
                    elif fault:
                        faults.append(f"{attention}, {case}: {fault}")
                    elif fault is not None:
                        passed[case] = True
        if faults:
            return "wrong", "; ".join(faults)
        reasons = [words for words in _tally.left - left if " models " in words]
        if sum(_dispatch.served.values()) == served:
            return "not served", "; ".join(reasons) or "no attention layer ran"
        return "equal", "; ".join([", ".join(passed), *reasons])


def _source(cls):
    return inspect.getsource(sys.modules[cls.__module__])


def _runnable(kind, cls, device, thorough):
    """An eager model, and the arguments of it and of the towers that it does not reach with those."""
    failure = fallback = None
    for make in tiny_models.configs(kind):
        try:
            config = make()
            model = tiny_models.randomised(cls, config).to(device)
        except Exception as error:
            failure = failure or error
            continue
        model.unused_config, runs, reached = config, [], set()
        parts = {name: part for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)}
        for name, part in parts.items():
            if name not in reached:
                try:
                    runs.append((name, _arguments(part, parts, reached, device)))
                except Exception as error:
                    failure = failure or error
        if "" in reached or (runs and not thorough) or (runs and len(reached) == len(parts) - 1):
            return model, runs
        fallback = fallback or (runs and (model, runs))
    if fallback:
        return fallback
    raise failure


def _arguments(model, parts, reached, device):
    failure, seen = LookupError(f"no guess at the inputs of {type(model).__name__}"), set()
    with contextlib.ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_hook(lambda *_, name=name: seen.add(name)))
        for arguments in tiny_models.inputs(model):
            seen.clear()
            arguments = {name: value.to(device) for name, value in arguments.items()}
            try:
                if not _floats(_forward(model, arguments)):
                    raise ValueError("the model gives no finite result")
            except Exception as error:
                failure = error
                continue
            reached.update(seen)
            return arguments
    raise failure


def _cases(ours, eager, arguments):
    """A name, and how to get our result, and how to get each that would be right."""

    def both(run, *rest):
        return partial(run, ours, *rest), partial(run, eager, *rest)

    yield "plain", *both(_forward, arguments)
    yield "weights", *both(_forward, {**arguments, "output_attentions": True})
    names = inspect.signature(eager.forward).parameters
    first = next((arguments[name] for name in _SEQUENCES if name in arguments), None)
    if first is None or len(first) != 2:
        return
    steps = torch.arange(length := first.shape[1], device=first.device)
    right, left = steps < length - steps.new_tensor([[0], [length // 3]]), steps >= steps.new_tensor([[4], [0]])
    masks = {"right": right, "left": left, "holes": right & (steps % 4 != 2)} if "attention_mask" in names else {}
    for side, keep in masks.items():
        padded = {**arguments, "attention_mask": keep.long()}
        yield f"padded {side}", *both(_forward, padded, keep), partial(_around, _zero_if_blind, eager, padded, keep)
    if "input_ids" not in arguments:
        return
    if "position_ids" in names and arguments.keys() == {"input_ids"} and first.dim() == 2:
        yield from _packed(ours, eager, first.device)
    if eager.can_generate() and masks:
        prompt = {name: value for name, value in arguments.items() if name != "decoder_input_ids"}
        for kind in ("dynamic", "static"):
            yield f"{kind} cache", *both(_generate, {**prompt, "attention_mask": left.long()}, kind)


_SEQUENCES = ("input_ids", "inputs_embeds", "input_values", "input_features")


def _packed(ours, eager, device):
    positions = torch.cat([torch.arange(length, device=device) for length in DOCUMENTS])[None]
    arguments = {"input_ids": tiny_models.tokens(*positions.shape).to(device), "position_ids": positions}
    keep = torch.ones_like(positions, dtype=torch.bool)
    keep[0, -1] = False
    number = (positions[0] == 0).cumsum(0)
    apart = torch.zeros(len(number), len(number), device=device).masked_fill(number[:, None] != number, -1e30)

    def alone(function, module, query, key, value, attention_mask=None, *rest, **options):
        """Layers of other kinds may mix documents, so the reference hides them inside attention."""
        if query.shape[2] == len(number) <= key.shape[2]:
            hidden = torch.nn.functional.pad(apart, (0, key.shape[2] - len(number)))[None, None]
            attention_mask = hidden if attention_mask is None else attention_mask + hidden
        out, *others = function(module, query, key, value, attention_mask, *rest, **options)
        if options.get("indices") is not None:  # all the keys that a query chose may lie in other documents
            out = out * (attention_mask > -1e29).any(3).mT[..., None]
        return out, *others

    if "anyattn" not in str(ours.config.get_text_config()._attn_implementation):
        return
    hooked = any(hasattr(module, "eager_attention_forward") for module in tiny_models.modules_of(eager))
    for name, more, real in (
        ("packed", {"use_cache": False}, None),
        ("packed with a cache", {}, None),
        ("packed and padded", {"attention_mask": keep.long()}, keep),
    ):
        right = partial(_around, alone, eager, {**arguments, **more}, real)
        # Attention of a model's own cannot be wrapped. With no cache and no padding, transformers parts the documents.
        other = [] if hooked else [partial(_forward, eager, {**arguments, "use_cache": False}, real)]
        yield name, partial(_forward, ours, {**arguments, **more}, real), right, *other


def _around(wrapper, eager, *arguments):
    """A forward pass with a wrapper around eager attention."""
    with contextlib.ExitStack() as patches:
        for module in tiny_models.modules_of(eager):
            for name in [name for name in vars(module) if name.endswith("eager_attention_forward")]:
                patches.enter_context(mock.patch.object(module, name, partial(wrapper, getattr(module, name))))
        return _forward(eager, *arguments)


def _as_sdpa(eager, arguments):
    """Called with no mask, a part that is meant to get one is causal under sdpa. A program that named none had that."""

    def run():
        model = tiny_models.build(type(eager), eager.unused_config, "sdpa").to(eager.device)
        model.load_state_dict(eager.state_dict())
        return _forward(model, arguments)

    return run


def _zero_if_blind(function, module, query, key, value, attention_mask=None, *rest, **options):
    """Eager gives a token that sees no key the mean of all values. Every other attention gives it zeros."""
    out, weights = function(module, query, key, value, attention_mask, *rest, **options)
    if attention_mask is not None and attention_mask.dim() == 4:
        out = out * (attention_mask.amax(-1, keepdim=True) > -1e30).transpose(1, 2)
    return out, weights


def _forward(model, arguments, keep=None):
    torch.manual_seed(0)
    found = _floats(model(**{name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}))
    return [x[keep] if keep is not None and x.shape[:2] == keep.shape else x for x in found]


def _generate(model, arguments, kind):
    torch.manual_seed(0)
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, num_beams=1, disable_compile=True)
    options.update(output_logits=True, return_dict_in_generate=True, pad_token_id=0)
    if kind == "static":
        options["cache_implementation"] = kind
    return _floats(model.generate(**arguments, **options).logits)


def _floats(output):
    """Without what a cache holds. Some models mark entries with infinities."""
    if torch.is_tensor(output):
        wanted = output.is_floating_point() and output.numel() and not output.isnan().all()
        return [output.nan_to_num(1e4, 0, 0).clamp(-1e4, 1e4)] if wanted else []
    if isinstance(output, dict):
        output = [value for name, value in output.items() if not any(word in name for word in _NOT_RESULTS)]
    return [x for each in output for x in _floats(each)] if isinstance(output, (list, tuple)) else []


_NOT_RESULTS = ("cache", "past", "attentions", "kv_states", "router")


def _fault(run, references):
    """None if eager attention itself does not run, and empty if all is well."""
    try:
        right = references[0]()
    except Exception:
        return None
    try:
        found = run()
    except Exception as error:
        return _line(error)
    if [x.shape for x in found] != [x.shape for x in right]:
        return "the results have other shapes"
    error = _error(found, right)
    if error <= TOLERANCE or any(_error(found, other()) <= TOLERANCE for other in references[1:]):
        return ""
    return f"error {error:.2g}"


def _error(found, right):
    return max((float((a - b).norm() / (b.norm() + 1e-6)) for a, b in zip(found, right)), default=0)


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


class _TooSlow(BaseException):
    """No handler inside a model may take it for its own."""


def _job(kind, device, attentions):
    def stop(*_):
        raise _TooSlow

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    start = time.process_time()
    try:
        return kind, *compare(kind, device, attentions), round(time.process_time() - start, 1)
    except _TooSlow:
        return kind, "untested", f"it takes more than {SECONDS} s", SECONDS
    except Exception as error:  # the other types must still be heard of
        return kind, "wrong", f"the comparison failed: {_line(error)}", 0
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def sample(count, seed):
    kinds = sorted(transformers.CONFIG_MAPPING.keys())
    return kinds if count is None else random.Random(seed).sample(kinds, count)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help="model types (all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--attention", action="append", choices=ATTENTIONS, help="the name that the model is given (each)"
    )
    parser.add_argument("--sample", type=int, metavar="N", help="so many types, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--log", type=Path, help="verdicts are added to this file, and types in it are not run again")
    parser.add_argument(
        "--again", action="append", default=[], metavar="VERDICT", help="except those with this verdict"
    )
    given = parser.parse_args(words)
    kinds, verdicts = given.kinds or sample(given.sample, given.seed), {}
    if unknown := [kind for kind in kinds if kind not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no model type {unknown[0]!r}")
    if given.log and given.log.exists():
        verdicts = {kind: verdict for kind, verdict, *_ in map(json.loads, given.log.read_text().splitlines())}
    waiting = [kind for kind in kinds if kind not in verdicts or verdicts[kind] in given.again]
    attentions = given.attention or ATTENTIONS
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in as_completed([pool.submit(_job, kind, given.device, attentions) for kind in waiting]):
            kind, verdicts[kind], reason, _ = job.result()
            print(f"{kind:32} {verdicts[kind]:11} {reason}", flush=True)
            if given.log:
                with given.log.open("a") as log:
                    print(json.dumps(job.result()), file=log)
    counts = Counter(verdicts[kind] for kind in kinds)
    summary = ", ".join(f"{counts[name]} {name}" for name in ("equal", "not served", "no model", "untested", "wrong"))
    print(f"transformers {transformers.__version__} on {given.device}: {summary}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
