// What both passes of `masks.selected` share. A tile is up to 64 heads of one query, which read one list of lists.cu.
//
// Thread blocks take the tiles by turns, and a warpgroup gathers their keys, 64 at a time, into a ring of slots. In latent
// attention v is the first columns of k, and then one slot serves as both. Otherwise K and V take a slot each.
#pragma once
#include "folded.cuh"
#include "scores.cuh"
#include "tiles.cuh"

constexpr int BLOCK = 64;

struct Task {
  int query, batch, token;  // `query` counts through the batch
  int kv_head, head, heads;
  const int* keys;
  int count;  // of keys. It is -1 for padding

  DEVICE int blocks() const { return ceil_div(count, BLOCK); }

  template <int N>
  DEVICE void hide(float (&s)[N], int block) const {
    const int left = count - block * BLOCK;
    if (left >= BLOCK) return;
    UNROLL for (int i = 0; i < N; i++)
      if (thread_column() + column_of(i) >= left) s[i] = -INFINITY;
  }
};

// The keys that a thread of the gathering warpgroup copies from. Loads return in order, so they are looked up a block
// early, ahead of that block's copies.
struct OwnKeys {
  int stored[4], count;

  DEVICE OwnKeys(const Task& task, int block) : count(task.count - block * BLOCK) {
    const int last = max(task.count, 1) - 1;
    UNROLL for (int i = 0; i < 4; i++) stored[i] = __ldg(task.keys + min(block * BLOCK + 16 * i + int(threadIdx.x / 8), last));
  }
};

// As `SliceRows`, but a warpgroup copies them whole, and all its threads arrive. Rows from `count` on become zeros.
class GatheredRows {
  const Element* from[4];
  int count;

  static DEVICE int row() { return threadIdx.x / 8; }
  static DEVICE int own_column() { return threadIdx.x % 8 * 8; }

 public:
  // Eight threads share a row, and source(i) is the address of a thread's row i.
  template <class Source>
  DEVICE GatheredRows(int count, Source source) : count(count) {
    UNROLL for (int i = 0; i < 4; i++) from[i] = source(i) + own_column();
  }

  template <int WIDTH>
  DEVICE void copy(Tile<64, WIDTH>& tile, Barrier& full) const {
    const unsigned to = shared_address(tile.panels[0][row()] + (own_column() ^ row() % 8 * 8));
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int first = 0; first < WIDTH; first += 64) {
        const bool exists = row() + 16 * i < count && (first + 64 <= WIDTH || first + own_column() < WIDTH);
        copy_run(to + 128 * (first + 16 * i), from[i] + first, exists);
      }
    full.arrive_after_copies();
  }
};

struct Selection {
  Strided q, k, v;
  const int *keys, *counts;
  Offset head_step;  // in lists. 0 if the KV heads share them
  int width;
  Divisor size;                         // the second dim of k
  int queries, rows, heads, group, tiles;  // `queries` in all, `rows` in a batch row, and `tiles` for a query's KV head

  DEVICE int tasks() const { return heads / group * queries * tiles; }

  DEVICE Task task(int number) const {
    const int first = number % tiles * 64, query = number / tiles % queries, kv_head = number / tiles / queries;
    const Offset list = kv_head * head_step + query;
    return {query, query / rows, query % rows, kv_head, kv_head * group + first, min(64, group - first),
            keys + list * width, uniform(__ldg(counts + list))};
  }

  DEVICE bool is_latent() const { return DIM >= VALUE_DIM && k.is_same(v); }

  // `of` is k or v.
  DEVICE const Element* key(const Strided& of, const Task& task, int stored) const {
    const int batch = size.into(stored);
    return of.at(batch, stored - batch * size.value, task.kv_head);
  }

  // Where a row of the tile lies in a contiguous [batch, rows, heads], and in a contiguous [batch, heads, rows].
  DEVICE Offset token_major(const Task& task, int row) const { return (Offset)task.query * heads + task.head + row; }
  DEVICE Offset head_major(const Task& task, int row) const { return ((Offset)task.batch * heads + task.head + row) * rows + task.token; }

  DEVICE GatheredRows find_keys(const Strided& of, const Task& task, const OwnKeys& own) const {
    return {own.count, [&](int i) { return key(of, task, own.stored[i]); }};
  }

  // A warpgroup runs these two.
  template <int WIDTH, class Slots, class Gate>
  DEVICE void load_keys(Slots& slots, Gate& gate, unsigned use, const Strided& of, const Task& task, const OwnKeys& own) const {
    const GatheredRows rows = find_keys(of, task, own);
    rows.copy(reinterpret_cast<Tile<64, WIDTH>&>(slots[use]), gate.await_empty(use));
  }

  template <int WIDTH>
  DEVICE void load_heads(Tile<64, WIDTH>& tile, Gate<1>& gate, unsigned use, const Strided& of, const Task& task) const {
    const auto head = [&](int i) { return of.at(task.batch, task.token, task.head + min(16 * i + int(threadIdx.x / 8), task.heads - 1)); };
    const GatheredRows rows(task.count > 0 ? task.heads : 0, head);
    rows.copy(tile, gate.await_empty(use));
  }
};
