"""The speed of transformers' `generate` with anyattn, beside `sdpa`, on one model with random weights.

The contenders take turns, and each step of decoding counts with its shortest time over the rounds. That keeps the
figures steady on a busy machine. The exit status is 1 if anyattn has less than 0.97 of the speed in any case.
"""

import argparse
import sys
import time

import torch
import transformers

import anyattn

# Width, feed-forward width, layers, heads, KV heads and vocabulary.
MODELS = {"smollm2-135m": (576, 1536, 30, 9, 3, 49152), "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256)}
LEAST = 0.97


class Clock(transformers.StoppingCriteria):
    """`generate` asks it after each token, and waits for the device there in any case."""

    def __init__(self, now):
        self.now, self.times = now, [now()]

    def __call__(self, input_ids, scores, **_):
        int(input_ids[0, -1])
        self.times.append(self.now())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def steps(model, attention, ids, keep, tokens):
    """The seconds that the prompt takes and then each token, and the first logits after the prompt's."""
    model.set_attn_implementation(attention)
    clock = Clock(time.process_time if ids.is_cpu and torch.get_num_threads() == 1 else time.perf_counter)
    found = model.generate(
        ids,
        attention_mask=keep,
        max_new_tokens=tokens,
        do_sample=False,
        stopping_criteria=[clock],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.tensor(clock.times, dtype=torch.float64).diff(), found.logits[0].float()


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", choices=MODELS, help="smollm2-135m on a CPU, llama-3.2-1b on a GPU")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--cases", default="1x32,1x512,4x128", help="batch x prompt; batches are padded on the left")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args(words)
    device = torch.device(given.device)
    name = given.model or ("smollm2-135m" if device.type == "cpu" else "llama-3.2-1b")
    width, inner, layers, heads, kv_heads, vocabulary = MODELS[name]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=given.layers or layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.LlamaForCausalLM(config).eval()
    model.to(torch.float32 if device.type == "cpu" else torch.bfloat16)
    where = f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}, {model.dtype}, {where}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("batch prompt   prompt ms: sdpa anyattn   ms a token: sdpa anyattn   speed: decoding  whole")
    ratios = []
    with anyattn.patch("transformers"):
        for case in given.cases.split(","):
            batch, length = map(int, case.split("x"))
            ids = torch.randint(1, vocabulary, (batch, length), device=device)
            keep = (torch.arange(length) >= torch.arange(batch)[:, None] * length // (2 * batch)).long().to(device)
            times, logits = {"sdpa": [], "anyattn": []}, {}
            for number in range(given.rounds + 1):
                for attention in sorted(times, reverse=number % 2 == 1):
                    taken, logits[attention] = steps(model, attention, ids, keep, given.tokens)
                    times[attention] += [taken] * (number > 0)  # the first round compiles
            if (logits["anyattn"] - logits["sdpa"]).norm() > 0.05 * logits["sdpa"].norm():
                raise SystemExit(f"the logits differ in the case {case}")
            theirs, ours = (torch.stack(each).amin(0) * 1e3 for each in times.values())
            ratios.append(float(theirs.sum() / ours.sum()))
            print(
                f"{batch:5} {length:6} {theirs[0]:17.1f} {ours[0]:7.1f} {theirs[1:].mean():18.2f}"
                f" {ours[1:].mean():7.2f} {theirs[1:].sum() / ours[1:].sum():17.3f} {ratios[-1]:6.3f}"
            )
    return int(min(ratios) < LEAST)


if __name__ == "__main__":
    sys.exit(main())
