// A slab is the part of P and dS that is in scratch memory at one time. Tasks write it and read it.
//
// It is made of cells, each 128 queries x 128 keys of one head. A slab has the visible cells of a few KV heads, of a
// run of up to 32 tiles of queries, and of a panel of `width` blocks of keys, counted inside each sequence. If a
// gradient's sum continues in a later slab, the partial sum is kept in float32 in a carry buffer.
#pragma once
#include "cells.cuh"
#include "scores.cuh"
#include "tiles.cuh"

constexpr int CELL = 128;
// Whether a SCORE task holds S and dP at the same time: see rebuild.cuh. If not, it packs weights into 16 bits between
// the two, which must not overflow.
constexpr bool AT_ONCE = DROPOUT || GRADIENTS > 0 || LONG_SCORE || !GENTLE;
// The most cells of a SCORE task. Code for both one and two of them has three copies of the expressions.
constexpr int SCORE_CELLS = AT_ONCE || SCORE_STEPS + MASK_STEPS > 32 ? 1 : 2;
constexpr int MOST_HALVES = 128;  // that another task sums over

struct Cell {
  BlockTile<64, 64> p[2][2], ds[2][2];  // [half of the queries][half of the keys]
  float sums[CELL];                     // of the rows of dS. A SCORE task puts its whole sum in its first cell
};

// A gradient is computed in COUNT parts of up to 256 columns.
template <int WIDTH>
struct Parts {
  static constexpr int COUNT = ceil_div(WIDTH, 256), STEP = round_up(ceil_div(WIDTH, COUNT), 64);
  static constexpr int COLUMNS = COUNT == 1 ? round_up(WIDTH, 16) : STEP;
  static constexpr int CARRIED = CELL * STEP / 4;  // float4s
};
using KeyParts = Parts<DIM>;
using ValueParts = Parts<VALUE_DIM>;

enum class Kind { END, SCORE, DQ, DK, DV };

struct alignas(16) Task {
  Sequence sequence;
  Kind kind;
  int head;         // a KV head for DK and DV
  int tile;         // of keys for DK and DV, else of queries
  int start, stop;  // SCORE: a range of blocks of keys. Others: the summed tokens, in halves of blocks
  int part;         // of the gradient's columns: see Parts. SCORE: whether the mask hides nothing of its cells
  int halves;       // with MASKED: how many of its halves of blocks are visible, and so in its list
  int cell;         // the index that the cells of the sequence's tile 0 would have, for the task's first query head
  int counter;      // which of Slabs::counters counts the task when it is done
  const float4* carried_in;  // either may be null
  float4* carried_out;
};

struct Slabs {
  Cell* cells;          // [2 buffers][query head][tile][block of keys % width]
  float4* query_carry;  // [query head][tile][part]
  float4* key_carry;    // [bank][KV head][block of keys % ring][part of dK or dV]
  unsigned* counters;   // zero at the start: SCORE tasks done in each buffer, other tasks done, tickets drawn
  int kv_heads, tiles, width, ring, banks;
  Cells mask;

  static constexpr int PRODUCTS_DONE = 2, TICKETS = 3;

  DEVICE Cell& cell(const Task& task, int head, int tile, int block) const {
    return cells[task.cell + (head * tiles + tile) * width + block % width];
  }
};
