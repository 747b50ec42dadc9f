"""The records that kernels take as arguments. A field that is None switches its code off at compile time.

An integer is a 32-bit value about which the compiler assumes nothing, unless its annotation here says otherwise.
So no kernel is specialised on a length, count or stride.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Long = int  # 64 bits
Stride = int  # 64 bits, a multiple of 8
Count = int  # 32 bits, a multiple of 8
Pointer = Any  # a tensor at any address, or None
Aligned = Any  # a tensor at a multiple of 16 bytes, or None

QUAD = 4  # float32 values in 16 bytes
LARGEST_TILE = 128  # tokens
WINDOW = 1 << 30  # tokens: see `descriptors.py`


class SideLayout(NamedTuple):
    """Where the sequences lie in the queries or the keys.

    A batch row has `whole` tokens. A launch covers `size` of them, from `origin` on: all, unless it is a stripe.
    """

    offsets: Pointer  # packed
    starts: Pointer  # one sequence a batch row
    used: Pointer
    sequences: int
    size: int
    origin: int
    whole: int

    def slots(self, block: int) -> int:
        """An upper bound on the number of tiles, whatever the lengths: see `tile/sequence.py`."""
        return self.sequences * -(-self.size // block) if self.offsets is None else self.size // block + self.sequences


class Pages(NamedTuple):
    table: Pointer
    width: int
    total: int


class PerToken(NamedTuple):
    """A few values (planes) for each token and head: float32 [1 + planes * heads, size].

    The first row is unused: see `descriptors.py`. Each sequence starts at a multiple of 4 values (a quad), as TMA
    needs, and is padded to one with harmless values.
    """

    data: Aligned
    heads: int
    size: Count


class Operand(NamedTuple):
    """[batch, tokens, heads, dim] with contiguous rows.

    With `scales` it is a float32 tensor that has been split: a row is a float16 high part
    followed by a low part.
    """

    data: Aligned
    batch: Stride
    row: Stride
    head: Stride
    size: int
    heads: int
    scales: PerToken | None = None
    pages: Pages | None = None


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    d_out: Operand


class RowFacts(NamedTuple):
    """What a backward knows about the rows of dS before it starts. It stays on the host."""

    terms: PerToken
    centres: Pointer
    delta: Pointer
    whole: bool  # the call has all of a row's keys (a block of a ring does not), so the row's sum is known
    sum_to_zero: bool
    gentle: bool  # no step of the score has a derivative above 1


class Output(NamedTuple):
    """A contiguous [batch, size, heads, dim]."""

    data: Aligned
    size: int
    heads: int


class Planes(NamedTuple):
    """A contiguous float32 [planes, batch, heads, rows]."""

    data: Pointer
    plane: Long


class Grid(NamedTuple):
    """A bias or mask, [batch, heads, rows, columns], with stride 0 where it broadcasts."""

    data: Pointer
    batch: Long
    head: Long
    row: Long
    column: Long

    @property
    def layout(self) -> str:
        return "strided" if self.row else "one row"


class VectorGrid(NamedTuple):
    """A Grid whose rows are contiguous, and can be read 8 elements at a time from each sequence's first key."""

    data: Aligned
    batch: Stride
    head: Stride
    row: Stride

    @property
    def layout(self) -> str:
        return "vectors"


class Captured(NamedTuple):
    """What the call's expressions read. A tuple that would be empty is None."""

    tensors: Any
    ints: Any
    longs: Long
    floats: Any


class Dropout(NamedTuple):
    seed: Pointer
    threshold: int
    gain: float


class Parameters(NamedTuple):
    """Everything about a call but q, k and v."""

    q: SideLayout
    kv: SideLayout
    heads: int
    group: int
    top_low: int
    top_high: int
    bottom_low: int
    bottom_high: int
    slope_factor: float
    unit: float  # kernels hold each score divided by this: see `_score/lowering.py`
    captured: Captured | None
    bias: Grid | VectorGrid | None
    sinks: Pointer
    intervals: Pointer
    masks: tuple[Grid | VectorGrid, ...] | None
    dropout: Dropout | None


class Lists(NamedTuple):
    """The visible tiles, as int32 [slots, heads, 1 + width]: a count, then `2 * tile + is_edge` for each, ascending."""

    table: Pointer
    heads: int  # 1 if all heads share a list
    width: int


class Slab(NamedTuple):
    """The score tiles that scratch memory holds at one time: [heads, query slots, columns].

    A query tile's columns count key tiles from the first one that its band reaches.
    """

    head_first: int
    heads: int
    slot_first: int
    slots: int
    column_first: int
    columns: int
    max_len: int  # the slabs cover sequences of up to this many keys. `kernels/overlong.py` takes longer ones
    sharers: int  # programs of the score pass for each query tile, at most `columns`


class Store(NamedTuple):
    """A slab's memory: [planes * tiles * block, block]."""

    memory: Aligned
    tiles: int
    bound: Pointer  # float16 only: an upper bound on |dS|, to scale dS into range. P is then scaled by 2^14
    sums: Pointer  # float32 [heads, slots, sharers, block]: of the rows of dS


class Dims(NamedTuple):
    """A compile-time view of a head dim: tiles hold `main + tail` features of it, each a power of two (or tail 0)."""

    dim: int
    main: int
    tail: int = 0

    @property
    def readable(self) -> int:
        """Features in an operand's row: zeros follow a dim that is no multiple of 8."""
        return -(-self.dim // 8) * 8

    @property
    def part(self) -> int:
        """Features in each half of a split row."""
        return 32 if self.dim <= 32 else -(-self.dim // 64) * 64

    @property
    def slices(self) -> int:
        return -(-self.dim // (self.main + self.tail))


class Tiles(NamedTuple):
    """The compile-time shape of one kernel."""

    block_q: int
    block_kv: int
    k_dims: Dims
    v_dims: Dims
    warps: int
    stages: int
    tma: bool = False
    step: int = 0  # how many tokens a slab's matrix product takes at a time
    held: bool = False  # the forward's query tile stays in registers
    listed: bool = False  # the kernel visits the tiles of `Lists`

    def visiting(self, lists: Lists | None) -> Tiles:
        return self if lists is None else self._replace(listed=True)

    def indirect(self, through_table: bool) -> Tiles:
        """More stages for a kernel whose addresses come from a table: Triton spends half of them on reading it."""
        return self._replace(stages=2 * self.stages - 1) if through_table else self


class Traits(NamedTuple):
    """The compile-time facts of a call, beyond the types of its records."""

    dtype: Any
    parts: int  # 0: 16-bit operands. float32 ones become 2 float16 parts, or 1 where TF32's precision is allowed
    functions: Any  # an `expression.Functions`
    cache: str = ""  # the name of the dtype of k and v, if that is a float8
    page_size: int = 0
    page_run: int = 1  # a power of two: paged keys are contiguous in runs of this many
    curved: bool = False  # the derivative of a score by q.k is not a constant
    loads: bool = False  # the expressions read tensors
    has_predicate: bool = False
    has_gain: bool = False
    bias_layout: str = ""
    mask_layouts: tuple[str, ...] = ()
    mask_blocks: tuple[tuple[int, ...], ...] = ()
    on_grid: bool = False  # every tile starts at a multiple of its size, counted in the stored tensors
    by_head: bool = False  # masks differ between heads
