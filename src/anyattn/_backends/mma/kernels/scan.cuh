// Which blocks of columns a tile streams.
#pragma once
#include "cells.cuh"
#include "expression.cuh"

struct alignas(16) Work {
  Sequence sequence;
  int head, row;       // the tile starts at this row, counted as `Grid::fold` says
  int top, height;     // its rows of the band
  int column, blocks;  // it streams this many blocks, from this column on
};

struct Block {
  int column;  // negative after the last
  bool whole;  // the mask hides nothing of it

  DEVICE bool exists() const { return column >= 0; }
};

// The visible blocks of SIZE columns, from the last to the first. Under a mask each warp looks up 32 of them at a time.
template <bool OF_KEYS, int SIZE>
class Scan {
  int left;  // blocks that it has not looked at
  unsigned shown = 0, whole = 0;

 public:
  DEVICE Scan(const Work& work) : left(work.blocks) {}

  // For so many query heads.
  DEVICE Block next(const Layout& layout, const Cells& cells, const Work& work, int first_head, int heads) {
    NO_UNROLL while (MASKED && shown == 0 && left > 0) look(cells.of(layout, work.sequence, first_head, heads), work);
    if (!MASKED) return {left > 0 ? work.column + --left * SIZE : -1, true};
    const int n = __ffs(shown) - 1;
    shown &= shown - 1;
    return {n < 0 ? -1 : work.column + (left + 31 - n) * SIZE, bool(whole >> (n & 31) & 1)};
  }

 private:
  DEVICE void look(const Cells::Part& map, const Work& work) {
    left -= 32;
    const int n = left + 31 - lane(), column = work.column + n * SIZE;
    unsigned flags = 0;
    if (n >= 0)
      flags = OF_KEYS ? map.under(column, SIZE, work.top, work.height) : map.under(work.top, work.height, column, SIZE);
    shown = __ballot_sync(WARP, flags & SOME_SHOWN);
    whole = __ballot_sync(WARP, flags == SOME_SHOWN);
  }
};

// As `Layout::search`, by a whole warp, so that a block waits for fewer loads before it starts.
template <class Position>
DEVICE int search_together(int count, int x, Position position) {
  int found = 0;
  NO_UNROLL for (int left = count; left > 1;) {
    const int step = ceil_div(left, 32), own = lane() * step;
    const int passed = 31 - __clz(__ballot_sync(WARP, own < left && position(found + own) <= x) | 1);
    found += passed * step;
    left = min(step, left - passed * step);
  }
  return found;
}
