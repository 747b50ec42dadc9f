// Where the sequences lie, and which keys their queries see.
#pragma once
#include "operations.cuh"

// One head of one sequence.
struct Tokens {
  int start, length, head, batch;
};

// q, k, v or dO.
template <class Stored>
struct StridedOf {
  const Stored* data;
  Offset batch_stride, token_stride, head_stride;

  DEVICE const Stored* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }

  DEVICE bool is_same(const StridedOf& other) const {
    return data == other.data && batch_stride == other.batch_stride && token_stride == other.token_stride && head_stride == other.head_stride;
  }
};

using Strided = StridedOf<Element>;

// Tells the host of bad input, as faults.py describes.
enum class Fault { QUERIES = 1, KEYS, PAGE, INDEX };
DEVICE void report_fault(Offset* report, int sequence, Fault what) { *report = 8 * (Offset)sequence + int(what); }

struct Range {
  int start, stop;
};

// A part of the scores. Row r sees the columns from r + low to r + high.
struct Band {
  int rows, columns, low, high;

  DEVICE Band transposed() const { return {columns, rows, -high, -low}; }

  // The columns that some of `count` rows from `row` on see.
  DEVICE Range seen(int row, int count) const {
    return {max(0, row + low), min(columns, min(row + count, rows) + high)};
  }

  // The same, in whole blocks.
  DEVICE Range blocks_seen(int row, int count, int block) const {
    const Range range = seen(row, count);
    return {range.start / block, ceil_div(range.stop, block)};
  }
};

// A sequence without the queries to which its band shows no key, and the keys that it shows to no query.
struct Sequence {
  Band band;  // rows are queries
  int q_start, kv_start, batch, number;
  int q_origin, kv_origin, diagonal;  // of the whole sequence: where it starts, and its keys less its queries

  DEVICE Tokens queries(int head) const { return {q_start, band.rows, head, batch}; }
  DEVICE Tokens keys(int head) const { return {kv_start, band.columns, head, batch}; }

  // Of the score in this row and column of the band.
  DEVICE Variables<int> variables(int head, int row, int column) const {
    return {batch, head, q_start + row, kv_start + column, number, q_origin, kv_origin, diagonal};
  }
};

// The tokens of q, or of k and v. `starts` and `used` may be null, and may hold anything.
struct SideLayout {
  const int *starts, *used;
  int size, above_size;  // a tape writes the size as 64 bits
  int heads, packed;

  DEVICE int start(int number) const { return starts ? clamp(starts[number], 0, size) : 0; }

  DEVICE Range extent(int number) const {
    const int first = start(number), room = max(0, (packed ? start(number + 1) : size) - first);
    return {first, first + (used ? clamp(used[number], 0, room) : room)};
  }

  DEVICE int length(int number) const { return extent(number).stop - extent(number).start; }

  // Whether the sequence's start and length are valid, so that `extent` has nothing to clamp.
  DEVICE bool fits(int number) const {
    const int first = starts ? starts[number] : 0, stop = packed ? starts[number + 1] : size;
    return 0 <= first && first <= stop && stop <= size && (!used || (0 <= used[number] && used[number] <= stop - first));
  }

  // Where a token lies in a contiguous [batch, size, heads] and in a contiguous [batch, heads, size].
  DEVICE Offset token_major(int batch, int token, int head) const { return ((Offset)batch * size + token) * heads + head; }
  DEVICE Offset head_major(int batch, int token, int head) const { return ((Offset)batch * heads + head) * size + token; }
};

struct Layout {
  SideLayout q, kv;
  int top_low, top_high, bottom_low, bottom_high;
  int count, group, plain;  // plain: every batch row is one whole sequence

  DEVICE int batches() const { return q.packed ? 1 : count; }

  // Of a whole sequence with these lengths.
  DEVICE Band band(int q_len, int kv_len) const {
    const int low = clamp(max(top_low, bottom_low + kv_len - q_len), -q_len, kv_len);
    return {q_len, kv_len, low, clamp(min(top_high, bottom_high + kv_len - q_len), -q_len, kv_len)};
  }

  DEVICE Sequence sequence(int number) const {
    const Range queries = q.extent(number), keys = kv.extent(number);
    const int q_len = queries.stop - queries.start, kv_len = keys.stop - keys.start;
    const int low = band(q_len, kv_len).low, high = band(q_len, kv_len).high;
    const int q_skip = max(0, -high), kv_skip = max(0, low);
    int rows = min(q_len, kv_len - low) - q_skip, columns = min(kv_len, q_len + high) - kv_skip;
    if (low > high || rows <= 0 || columns <= 0) rows = columns = 0;
    const Band trimmed = {rows, columns, low + q_skip - kv_skip, high + q_skip - kv_skip};
    return {trimmed, queries.start + q_skip, keys.start + kv_skip, q.packed ? 0 : number, number,
            queries.start, keys.start, kv_len - q_len};
  }

  // As `Sequence::keys`, but also for packed queries whose keys have a row for each sequence, as pages give them.
  DEVICE Tokens keys(const Sequence& sequence, int head) const {
    return {sequence.kv_start, sequence.band.columns, head, kv.packed ? 0 : sequence.number};
  }

  // Reports a sequence that does not fit.
  DEVICE void check(int thread, int threads, Offset* report) const {
    NO_UNROLL for (int number = thread; number < count; number += threads) {
      if (!q.fits(number)) report_fault(report, number, Fault::QUERIES);
      else if (!kv.fits(number)) report_fault(report, number, Fault::KEYS);
    }
  }

  // The last sequence whose `position` is at most x, or the first.
  template <class Position>
  DEVICE int search(int x, Position position) const {
    int found = 0;
    for (int stop = count; stop - found > 1;) {
      const int middle = (found + stop) / 2;
      if (position(middle) <= x) found = middle;
      else stop = middle;
    }
    return found;
  }

  // Scratch memory is divided into slots of `unit` queries, and each sequence starts a new slot. This numbering needs
  // no prefix sum over the sequences, and wastes at most one slot for each.
  DEVICE int first_slot(int number, int unit) const {
    return q.packed ? q.start(number) / unit + number : number * ceil_div(q.size, unit);
  }

  DEVICE int slots(int unit) const { return q.packed ? q.size / unit + count : count * ceil_div(q.size, unit); }

  DEVICE int owner_of_slot(int slot, int unit) const {
    return q.packed ? search(slot, [&](int number) { return first_slot(number, unit); }) : slot / ceil_div(q.size, unit);
  }

  // The sequence that a query belongs to, if any does.
  DEVICE int owner_of_query(int batch, int token) const {
    return q.packed ? search(token, [&](int number) { return q.start(number); }) : batch;
  }

  // Calls visit(batch, token, is_padding) with a whole warp for each query, or key, that is in no tile.
  // The work is shared by `warps` warps, of which this is number `warp`.
  template <bool KEYS, class Visit>
  DEVICE void for_idle_tokens(int warp, int warps, Visit visit) const {
    const SideLayout& side = KEYS ? kv : q;
    if (plain && (KEYS ? sequence(0).band.columns : sequence(0).band.rows) == side.size) return;
    const int runs = ceil_div(side.size, 32);
    for (int run = warp; run < runs * (side.packed ? 1 : count); run += warps) {
      const int batch = run / runs, first = run % runs * 32, token = first + lane();
      const int number = side.packed ? search(token, [&](int n) { return side.start(n); }) : batch;
      const Range extent = side.extent(number);
      const unsigned padding = __ballot_sync(WARP, token < extent.start || token >= extent.stop);
      const Sequence found = sequence(number);
      const unsigned place = token - (KEYS ? found.kv_start : found.q_start);
      unsigned idle = __ballot_sync(WARP, token < side.size && place >= (KEYS ? found.band.columns : found.band.rows));
      NO_UNROLL for (; idle; idle &= idle - 1) {
        const int i = __ffs(idle) - 1;
        visit(batch, first + i, padding >> i & 1);
      }
    }
  }
};
