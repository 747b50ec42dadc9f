"""The patch: our functions under SageAttention's name, whether that is installed, broken or absent."""

from __future__ import annotations

from .._following import following
from .._installed import Installed
from .._patching import Patcher
from ..flash_attn._clients import tell_diffusers
from . import _functions

VERSION = "2.2.0"  # the release whose interface this is
_PACKAGE, _CORE = "sageattention", "sageattention.core"


def supply(patcher: Patcher) -> None:
    ours = {name: call for name, call in vars(_functions).items() if name.startswith("sageattn")}
    calls = following(Installed.find(_CORE), ours)
    patcher.supply({_PACKAGE: {**calls, "__version__": VERSION}, _CORE: calls})
    patcher.distribution(_PACKAGE, VERSION, [_PACKAGE])
    tell_diffusers(patcher, {"_CAN_USE_SAGE_ATTN": True, **calls})
