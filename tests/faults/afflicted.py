"""Run by test_processes.py: `afflicted.py DEVICE CASE FAULT...` takes two checked steps and prints what served them."""

import json
import resource
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

device, kind, *faults = sys.argv[1:]
if "no_triton" in faults:
    sys.modules["triton"] = None

import torch  # noqa: E402

import anyattn  # noqa: E402
from harness.cases import CASES  # noqa: E402
from harness.compare import check  # noqa: E402

# Triton is every card's first choice for a bias, and `hopper` takes no float32.
for_triton = {"dtype": torch.float32, "bias": "qk", "bias_grad": False}
case = CASES["causal"].at(dim=32, **for_triton if kind == "triton" else {"dtype": torch.bfloat16})
torch.zeros(1, device=device)

if "no_nvrtc" in faults:
    mock.patch("anyattn._backends.cuda.nvrtc._candidates", return_value=[Path("libnvrtc-absent.so")]).start()
if "full_disk" in faults:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # every write to a file fails
if "interrupt" in faults:
    compiler = "triton.compile" if kind == "triton" else "anyattn._backends.cuda.nvrtc.compile_program"
    with mock.patch(compiler, side_effect=KeyboardInterrupt):
        try:
            check(case, None, device)
        except KeyboardInterrupt:
            pass
        else:
            sys.exit("the interrupt was swallowed")

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    if "threads" in faults:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda seed: check(case.at(seed=seed), None, device), range(4)))
    check(case, None, device)
    check(case, None, device)

q, k, v, options, *_ = case.draw(device)
plan = anyattn.explain(q, k, v, **options)
ours = [text for text in (str(warning.message) for warning in caught) if text.startswith("anyattn")]
print(json.dumps({"backends": sorted({plan.forward, plan.backward}), "warnings": ours}))
