"""A program that ran before a patch runs after it: what it imports is there, in the convention that it knows."""

import importlib
import inspect
import sys
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.compat import _following

# Read from the sources of Unsloth 2026.10, OpenRLHF 0.11, axolotl 0.21, ms-swift 4.6, verl 0.9, torchtitan 0.4,
# diffusers 0.43, transformers 5.27, megatron-core 0.16, TransformerEngine 2.21, ring-flash-attn 0.1 and
# mistral_inference 1.6. The last lines of each are for models that bring their own code.
FLASH_ATTN = """
flash_attn: __file__ __version__ flash_attn_func flash_attn_varlen_func flash_attn_with_kvcache flash_attn_interface
flash_attn.bert_padding: index_first_axis pad_input rearrange unpad_input
flash_attn.cute: flash_attn_func flash_attn_varlen_func
flash_attn.cute.interface: _flash_attn_bwd _flash_attn_fwd _validate_head_dims flash_attn_func flash_attn_varlen_func
flash_attn.flash_attn_interface: _flash_attn_backward _flash_attn_forward _wrapped_flash_attn_backward
flash_attn.flash_attn_interface: _flash_attn_varlen_backward _flash_attn_varlen_forward _wrapped_flash_attn_forward
flash_attn.flash_attn_interface: flash_attn_cuda flash_attn_gpu
flash_attn.flash_attn_interface: flash_attn_func flash_attn_varlen_func flash_attn_varlen_qkvpacked_func
flash_attn.layers.rotary: apply_rotary_emb
flash_attn.losses.cross_entropy: CrossEntropyLoss
flash_attn.ops.triton.cross_entropy: cross_entropy_loss
flash_attn.utils.distributed: all_gather
flash_attn_2_cuda: varlen_bwd
flash_attn.layers.rotary: RotaryEmbedding apply_rotary_emb_func
flash_attn.modules.mha: FlashCrossAttention FlashSelfAttention MHA
flash_attn.modules.mlp: FusedMLP GatedMlp Mlp
flash_attn.ops.fused_dense: FusedDense
flash_attn.ops.layer_norm: dropout_add_layer_norm
flash_attn.ops.rms_norm: DropoutAddRMSNorm RMSNorm rms_norm
flash_attn.ops.triton.layer_norm: RMSNorm layer_norm_fn rms_norm_fn
flash_attn.ops.triton.rotary: apply_rotary
"""
FLASH_ATTN_3 = """
flash_attn_3.flash_attn_interface: _flash_attn_forward flash_attn_with_kvcache
flash_attn_interface: _flash_attn_backward _flash_attn_forward
flash_attn_interface: flash_attn_func flash_attn_varlen_func flash_attn_with_kvcache
flash_attn_interface: flash_attn_combine flash_attn_qkvpacked_func get_scheduler_metadata
"""
XFORMERS = """
xformers: __version__ ops
xformers._cpp_lib: _register_extensions
xformers.ops: LowerTriangularMask SwiGLU fmha memory_efficient_attention
xformers.ops.common: get_xformers_operator
xformers.ops.fmha: _set_use_fa3 attn_bias flash3 memory_efficient_attention
xformers.ops.fmha.attn_bias: AttentionBias BlockDiagonalCausalMask BlockDiagonalCausalWithOffsetPaddedKeysMask
xformers.ops.fmha.attn_bias: BlockDiagonalMask LowerTriangularMask
xformers.ops: RMSNorm index_select_cat scaled_index_add swiglu unbind
xformers.ops.fmha: ALL_BW_OPS ALL_FW_OPS Inputs merge_training
"""
IMPORTS = {"flash_attn": FLASH_ATTN, "flash_attn_3": FLASH_ATTN_3, "xformers": XFORMERS}


@pytest.mark.parametrize("broken", [False, True], ids=["absent", "broken"])
@pytest.mark.parametrize("patch", IMPORTS)
def test_the_names_that_clients_import(patch, broken, install):
    lines = [line.split(": ") for line in IMPORTS[patch].strip().splitlines()]
    if broken:
        parents = {module.rpartition(".")[0] for module, _ in lines}
        paths = (module.replace(".", "/") + ("/__init__.py" if module in parents else ".py") for module, _ in lines)
        install(dict.fromkeys(paths, "raise OSError('undefined symbol')"))
    missing = []
    with anyattn.patch(patch):
        for module, names in lines:
            found = __import__(module, fromlist=names.split())
            missing += [f"{module}.{name}" for name in names.split() if not hasattr(found, name)]
    assert not missing


@pytest.mark.parametrize("name", ["flash_attn_interface", "flash_attn_3"])
def test_flash_attention_3_is_not_supplied_unasked(name):
    with anyattn.patch(), pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def test_an_installed_packages_own_python_files_load(install):
    install(
        {
            "flash_attn/__init__.py": "raise OSError('undefined symbol')",
            "flash_attn/bert_padding.py": "def unpad_input(x, mask): return 'four results'",
            "flash_attn/modules/__init__.py": "",
            "flash_attn/modules/mha.py": "from flash_attn import flash_attn_func\nclass ParallelMHA: pass",
        }
    )
    with anyattn.patch("flash_attn"):
        from flash_attn.bert_padding import unpad_input
        from flash_attn.modules import mha
    assert unpad_input(0, 0) == "four results" and hasattr(mha, "ParallelMHA")
    assert mha.flash_attn_func is anyattn.compat.flash_attn.flash_attn_func


# The outline of two releases of FlashAttention 3. The earlier gave the LSE unasked, and had no `qv`.
EARLY_FA3 = """
import flash_attn_3_cuda
class Function:
    def forward(ctx, *arguments):
        return out, softmax_lse
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), sink_token_length=0):
    return Function.apply(q, k, v)
"""
LATE_FA3 = """
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, return_attn_probs=False):
    if q_descale is not None:
        return "run by the original"
    return (out, softmax_lse) if return_attn_probs else out
"""


def test_an_installed_flash_attention_3_is_served_in_its_own_convention(install):
    install({"flash_attn_interface.py": EARLY_FA3})
    q = torch.randn(2, 6, 2, 8)
    with anyattn.patch("flash_attn"):
        from flash_attn_interface import flash_attn_func
    right = anyattn.attention(q, q, q, scale=0.5, causal=True, window=(2, 0), return_lse=True)
    assert_close(flash_attn_func(q, q, q, 0.5, True, (2, 0), 0), right)
    assert list(inspect.signature(flash_attn_func).parameters)[5] == "window_size"
    with pytest.raises(NotImplementedError, match="sink_token_length"):
        flash_attn_func(q, q, q, sink_token_length=4)


@pytest.mark.parametrize("early", [False, True])
def test_what_anyattn_refuses_goes_to_an_installed_package_that_works(early, install, monkeypatch):
    install({"flash_attn_interface.py": LATE_FA3})
    monkeypatch.setattr(_following, "left", Counter())
    if early:
        importlib.import_module("flash_attn_interface")
    q = torch.randn(2, 6, 2, 8)
    with anyattn.patch("flash_attn"):
        from flash_attn_interface import flash_attn_func

        assert_close(flash_attn_func(q, q, q), anyattn.attention(q, q, q))
        assert flash_attn_func(q, q, q, qv=q, q_descale=torch.ones(2, 2)) == "run by the original"
    assert _following.left == {"calls left to the installed flash_attn_interface": 1}


@pytest.mark.parametrize("name", ["FA3", "FA4"])
def test_torch_can_activate_it(name):
    attention = pytest.importorskip("torch.nn.attention")
    if not hasattr(attention, "restore_flash_attention_impl"):
        pytest.skip("needs torch's registry of flash attention")
    active = sys.modules["anyattn.compat._patching"]._active
    with anyattn.patch("flash_attn"):
        attention.activate_flash_attention_impl(name)
        assert attention.current_flash_attention_impl() == name and "sdpa" in active
        attention.restore_flash_attention_impl()
        assert "sdpa" not in active
