// The blocks of columns that a tile streams, from the last to the first.
//
// Under a band alone they are a range. Under any other mask, the warp that hands out a tile first lists its visible
// blocks, from the map of cells.cuh. A list is never empty: a tile that sees nothing gets one hidden block, and so its
// results come out as those of any rows that see no key.
#pragma once
#include "cells.cuh"
#include "expression.cuh"
#include "shares.cuh"

struct alignas(16) Work {
  Sequence sequence;
  int head, row;       // the tile starts at this row of the band
  int column, blocks;  // it streams this many blocks of columns, from this column on. 0 blocks: no work is left
  int list;            // or with MASKED, those that are listed from this entry on
#if SERVING
  Share share;
#endif
};

struct alignas(8) Entry {
  int column;  // plus 1 if the mask hides nothing of the block
  int turn;    // how many earlier tiles of the sequence list the block, if that is asked for. -1 for a hidden block
};

struct Lists {
  Cells cells;
  Entry* entries;   // `room` for each slot of each thread block's queue
  int room, turns;  // `turns`: whether to count them

  // Run by one warp, on work that is in shared memory. With BY_KEYS, its rows are keys and its columns queries.
  template <bool BY_KEYS, int ROWS, int BLOCK>
  DEVICE void write(const Layout& layout, Work& work, int slot, int first_head, int heads) const {
    const Cells::Part map = cells.of(layout, work.sequence, first_head, heads);
    const auto under = [&](int row, int column) {
      return BY_KEYS ? map.under(column, BLOCK, row, ROWS) : map.under(row, ROWS, column, BLOCK);
    };
    Entry* list = entries + slot * room + 1;  // a walk reads one entry past its end
    int count = 0;
    NO_UNROLL for (int first = 0; first < work.blocks; first += 32) {
      const int column = work.column + (first + lane()) * BLOCK;
      const unsigned flags = first + lane() < work.blocks ? under(work.row, column) : 0;
      const unsigned shown = __ballot_sync(WARP, flags & SOME_SHOWN);
      if (flags & SOME_SHOWN) list[count + __popc(shown & (1u << lane()) - 1)] = {column + (flags == SOME_SHOWN), 0};
      count += __popc(shown);
    }
    __syncwarp();
    NO_UNROLL for (int n = lane(); BY_KEYS && turns && n < count; n += 32) {
      const int column = list[n].column & ~1;
      int earlier = 0;
      NO_UNROLL for (int row = work.sequence.band.seen(column, BLOCK).start / ROWS * ROWS; row < work.row; row += ROWS)
        earlier += under(row, column) & SOME_SHOWN;
      list[n].turn = earlier;
    }
    if (lane() == 0) {
      list[-1] = {};
      if (count == 0) list[count++] = {work.column, -1};
      work.blocks = count;
      work.list = slot * room + 1;
    }
    __syncwarp();
  }
};

// It starts at the last block.
template <int BLOCK>
class Walk {
  const Lists& lists;
  int at, entry;

 public:
  DEVICE Walk(const Lists& lists, int column, int blocks, int list) : lists(lists), at(list + blocks) {
    entry = column + blocks * BLOCK;
    next();
  }

  DEVICE Walk(const Lists& lists, const Work& work) : Walk(lists, work.column, work.blocks, work.list) {}

  DEVICE void next() { entry = MASKED ? __ldcg(&lists.entries[--at].column) : entry - BLOCK; }
  DEVICE int column() const { return MASKED ? entry & ~1 : entry; }
  DEVICE bool is_whole() const { return entry & 1; }
  DEVICE int turn() const { return __ldcg(&lists.entries[at].turn); }
};
