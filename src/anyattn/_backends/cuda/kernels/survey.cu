// Fills the map of cells.cuh. A thread block takes one row of cells.
//
// A thread first tries to decide a cell by interval arithmetic. If that fails, its warp tries the same for each row of
// the cell. Only where that fails too is the mask evaluated for each score.
#include "cells.cuh"
#include "expression.cuh"

struct Survey {
  Layout layout;
  Cells cells;
  Captured given;
};

constexpr int WARPS = 16;
constexpr unsigned BOTH = SOME_SHOWN | SOME_HIDDEN;

DEVICE unsigned of_any_lane(unsigned flags) {
  return __any_sync(WARP, flags & SOME_SHOWN) * SOME_SHOWN | __any_sync(WARP, flags & SOME_HIDDEN) * SOME_HIDDEN;
}

struct Strip {
  const Captured& given;
  const Sequence& sequence;
  int head, top, rows, size;

  DEVICE int columns(int cell) const { return min(size, sequence.band.columns - cell * size); }

  // The flags of `count` rows of a cell, from its row `first` on. 0 if they cannot be told.
  DEVICE unsigned by_bounds(int cell, int first, int count) const {
    const Variables<int> at = sequence.variables(head, top + first, cell * size);
    const Bounds row = {at.row, at.row + count - 1}, column = {at.column, at.column + columns(cell) - 1};
    const Bounds shown = visibility(given, {at.batch, at.head, row, column, at.sequence, at.q_start, at.kv_start, at.diagonal});
    return shown.low ? SOME_SHOWN : shown.high ? 0 : SOME_HIDDEN;
  }

  // Run by a whole warp.
  DEVICE unsigned by_rows(int cell) const {
    unsigned found = 0;
    NO_UNROLL for (int first = 0; first < rows && found != BOTH; first += 32) {
      const unsigned own = by_bounds(cell, min(first + lane(), rows - 1), 1);
      found |= of_any_lane(own);
      if (found != BOTH && __any_sync(WARP, own == 0)) found |= by_scores(cell, first, min(32, rows - first));
    }
    return found;
  }

  DEVICE unsigned by_scores(int cell, int first, int count) const {
    unsigned found = 0;
    NO_UNROLL for (int column = lane(); column < columns(cell); column += 32) {
#pragma unroll 4
      for (int row = first; row < first + count; row++)
        found |= is_visible(given, sequence.variables(head, top + row, cell * size + column)) ? SOME_SHOWN : SOME_HIDDEN;
    }
    return of_any_lane(found);
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) survey(const __grid_constant__ Survey call) {
  const Layout& layout = call.layout;
  const Cells& cells = call.cells;
  const int head = blockIdx.x % cells.heads, slot = blockIdx.x / cells.heads;
  const Sequence sequence = layout.sequence(layout.owner_of_slot(slot, cells.size));
  const int place = slot - layout.first_slot(sequence.number, cells.size), top = place * cells.size;
  if (place < 0 || place >= ceil_div(sequence.band.rows, cells.size)) return;

  const Strip strip = {call.given, sequence, head, top, MASKED_BY_ROW ? min(cells.size, sequence.band.rows - top) : 1, cells.size};
  const Range reach = sequence.band.blocks_seen(top, cells.size, cells.size);
  const int count = ceil_div(sequence.band.columns, cells.size);
  // Neighbouring cells go to different warps, since the hard ones lie together.
  NO_UNROLL for (int first = threadIdx.x / 32; first < count; first += 32 * WARPS) {
    const int cell = first + WARPS * lane();
    const bool in_band = reach.start <= cell && cell < reach.stop;
    unsigned flags = in_band ? strip.by_bounds(cell, 0, strip.rows) : 0;
    NO_UNROLL for (unsigned open = __ballot_sync(WARP, in_band && flags == 0); open; open &= open - 1) {
      const int owner = __ffs(open) - 1;
      const unsigned found = strip.by_rows(first + WARPS * owner);
      if (lane() == owner) flags = found;
    }
    if (cell < count) cells.flags[head * cells.head_step + (Offset)slot * cells.width + cell] = flags;
  }
}
