// The backward pass of wide heads, whose dK and dV do not fit a block's registers together.
//
// slab_scores.cu writes P' and dS' to scratch memory, and slab_products.cu multiplies them into the three gradients. A
// slab is the part that is in scratch memory at one time: some KV heads, and a run of slots of CELL queries.
#pragma once
#include "centres.cuh"
#include "scan.cuh"
#include "scores.cuh"
#include "statistics.cuh"
#include "store.cuh"

constexpr int CELL = 128;

// CELL keys x CELL queries of one head, in squares of 16 x 16. Each lane has its part of an accumulator.
using Weights = Elements<8>[CELL / 16][CELL / 16][32];

struct Cell {
  Weights p, ds;
};

struct Slab {
  Cell* cells;    // [query head][slot][block of keys % reach]
  float4* carry;  // the sums of dK and dV that go on in a later slab, for each slot of keys. Such a slab has one KV head
  int first_head, kv_heads, first_slot, slots;
  int reach;      // no tile of queries sees more blocks of keys

  DEVICE Cell& cell(const Layout& layout, int head, int slot, int column) const {
    return cells[((Offset)(head - first_head * layout.group) * slots + slot - first_slot) * reach + column / CELL % reach];
  }

  // Run by a whole warp. The slot's tile of queries, with all the keys that it sees, or else no blocks.
  static DEVICE Work queries_of(const Layout& layout, int slot, int head) {
    const Sequence sequence = layout.sequence(owner(layout, slot));
    const int tile = slot - layout.first_slot(sequence.number, CELL);
    if (tile < 0 || tile >= ceil_div(sequence.band.rows, CELL)) return {};
    const Range seen = sequence.band.blocks_seen(tile * CELL, CELL, CELL);
    return {sequence, head, tile * CELL, tile * CELL, CELL, seen.start * CELL, seen.stop - seen.start};
  }

  static DEVICE int owner(const Layout& layout, int slot) {
    if (!layout.q.packed) return slot / ceil_div(layout.q.size, CELL);
    return search_together(layout.count, slot, [&](int number) { return layout.first_slot(number, CELL); });
  }
};

struct SlabBackward {
  Strided q, k, v, d_out;
  Layout layout;
  Cells mask;
  Slab slab;
  Statistics statistics;
  Centres centres;
  Target<DIM> dq, dk;
  Target<VALUE_DIM> dv;
  int run;  // of slab_scores.cu: the most cells that a block computes
  Scores scores;
};
