// Rotates q and the new keys, and writes those and the new values into a cache. A warp takes one head of one token:
// first those of q, if it is rotated, then those of k, then those of v. `_features/cache.py` has the meaning.
//
// A token whose slot lies outside the cache is not written, and one beyond the rotary tables becomes NaN.
// The tables have entries of TABLE_BYTES, which are float16 with TABLE_FLOAT16.
#include "ptx.cuh"

constexpr int WARPS = 4, READS = 4;  // that a lane has under way

#if TABLE_BYTES == 8
using Entry = double;
#elif TABLE_BYTES == 4
using Entry = float;
#else
using Entry = unsigned short;
#endif

template <bool HALF, class T>
DEVICE float as_float(T x) {
  if constexpr (sizeof(T) > 2) return x;
  else return HALF ? widen(x) : __uint_as_float(unsigned(x) << 16);
}

DEVICE Element as_element(float x) { return FLOAT32 ? Element(x) : Element(pack(x, 0) & 0xffff); }

struct Features {
  Element* first;
  Offset stride;

  DEVICE Element& operator[](int d) const { return first[d * stride]; }
};

// [batch, size, heads, dim]. A packed tensor has one batch row.
struct Tokens {
  Element* data;
  Offset batch_stride, token_stride, head_stride, dim_stride;
  int batch, size, heads, dim;

  DEVICE Features at(int row, int token, int head) const {
    return {data + row * batch_stride + token * token_stride + head * head_stride, dim_stride};
  }
};

// [positions, pairs]
struct Table {
  const Entry* data;
  Offset position_stride, pair_stride;

  DEVICE float at(int position, int pair) const {
    return as_float<TABLE_FLOAT16>(data[position * position_stride + pair * pair_stride]);
  }
};

struct Rotary {
  Table cos, sin;
  const int* starts;
  int positions, pairs;  // no pairs: nothing is rotated
  int interleaved, ordered;

  // Feature d, at a position in the tables. It rounds as torch does, and has no branch, so that reads overlap.
  DEVICE Element turned(Features x, int d, int position) const {
    const int own = min(d, 2 * pairs - 1), second = interleaved ? own & 1 : own >= pairs;
    const int pair = interleaved ? own >> 1 : own - second * pairs, apart = interleaved ? 1 : pairs;
    const Element given = x[d], partner = x[second ? own - apart : own + apart];
    const float straight = __fmul_rn(as_float<FLOAT16>(given), cos.at(position, pair));
    const float across = __fmul_rn(as_float<FLOAT16>(partner), sin.at(position, pair));
    return d == own ? as_element(second ? straight + across : straight - across) : given;
  }
};

struct Appending {
  Tokens q, k, v, k_cache, v_cache;
  Rotary rotary;
  const int *lengths, *left_padding, *pages, *q_offsets, *new_offsets;
  Element* turned_q;  // contiguous
  int* used;
  int sequences, width;  // of the page table, or 1
  unsigned q_rows, new_rows;  // heads of all tokens
};

// One head of one token.
struct Row {
  Features features;
  int head, sequence;
  Offset index;  // of the token in its sequence
  bool real;     // it lies in a sequence
};

DEVICE Row row_of(const Tokens& x, unsigned number, const int* offsets, int sequences) {
  const int head = number % x.heads, token = number / x.heads % x.size, batch = number / x.heads / x.size;
  const Features features = x.at(batch, token, head);
  if (!offsets) return {features, head, batch, token, true};
  int sequence = 0;  // the last that starts at or before the token
  for (int count = sequences; count > 1; count -= count / 2)
    if (offsets[sequence + count / 2] <= token) sequence += count / 2;
  const bool real = offsets[0] <= token && token < offsets[sequences];
  return {features, head, sequence, Offset(token) - offsets[sequence], real};
}

template <class Source>
DEVICE void fill(Features to, int dim, Source source) {
  NO_UNROLL for (int first = lane(); first < dim; first += 32 * READS) {
    Element x[READS];
    UNROLL for (int n = 0; n < READS; n++) x[n] = source(min(first + 32 * n, dim - 1));
    UNROLL for (int n = 0; n < READS; n++)
      if (first + 32 * n < dim) to[first + 32 * n] = x[n];
  }
}

// A negative position, as in a row that only pads the batch, is turned like 0.
DEVICE void rotate(Features to, Features from, int dim, const Rotary& rotary, Offset position) {
  if (position < 0) position = 0;
  if (position < rotary.positions) fill(to, dim, [&](int d) { return rotary.turned(from, d, int(position)); });
  else fill(to, dim, [&](int d) { return d < 2 * rotary.pairs ? as_element(__int_as_float(0x7fffffff)) : from[d]; });
}

DEVICE void count_keys(const Appending& call, int sequence) {
  const int* offsets = call.new_offsets;
  const unsigned added = offsets ? unsigned(offsets[sequence + 1]) - offsets[sequence] : call.k.size;
  const unsigned used = call.lengths[sequence] + added - (call.left_padding ? call.left_padding[sequence] : 0);
  call.used[sequence] = max(int(used), 0);
}

DEVICE void turn_query(const Appending& call, unsigned number) {
  const Row row = row_of(call.q, number, call.q_offsets, call.sequences);
  const Offset position = row.real ? call.rotary.starts[row.sequence] + row.index * call.rotary.ordered : 0;
  rotate({call.turned_q + Offset(number) * call.q.dim, 1}, row.features, call.q.dim, call.rotary, position);
}

DEVICE void store(const Appending& call, const Tokens& x, const Tokens& cache, unsigned number, bool turns) {
  const Row row = row_of(x, number, call.new_offsets, call.sequences);
  const Offset position = call.lengths[row.sequence] + row.index;
  if (!row.real || position < 0 || position >= Offset(call.width) * cache.size) return;
  const int page = call.pages ? call.pages[Offset(row.sequence) * call.width + position / cache.size] : row.sequence;
  if (page < 0 || page >= cache.batch) return;
  const Features slot = cache.at(page, position % cache.size, row.head);
  if (turns) rotate(slot, row.features, x.dim, call.rotary, call.rotary.starts[row.sequence] + row.index);
  else fill(slot, x.dim, [&](int d) { return row.features[d]; });
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) append(const __grid_constant__ Appending call) {
  const Offset thread = Offset(blockIdx.x) * 32 * WARPS + threadIdx.x, warp = thread / 32, past_q = warp - call.q_rows;
  if (thread < call.sequences) count_keys(call, thread);
  if (past_q < 0) turn_query(call, warp);
  else if (past_q < call.new_rows) store(call, call.k, call.k_cache, past_q, call.rotary.pairs > 0);
  else if (past_q - call.new_rows < call.new_rows) store(call, call.v, call.v_cache, past_q - call.new_rows, false);
}
