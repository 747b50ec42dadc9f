"""What the drop-ins handed to others, for the summary that `anyattn run` prints."""

from __future__ import annotations

from collections import Counter

# By a few words on what was left and to whom, such as "SDPA calls left to torch".
left: Counter[str] = Counter()
