"""Fused attention for PyTorch that always runs."""

from . import masks, parallel
from ._api import attention, explain
from ._features.sequences import Sequences
from ._merge import merge
from ._plan.plan import Plan
from .compat._patching import patch

__version__ = "0.2.0"
__all__ = ["Plan", "Sequences", "attention", "explain", "masks", "merge", "parallel", "patch"]
