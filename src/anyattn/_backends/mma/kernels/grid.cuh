// Which tile a thread block takes.
#pragma once
#include "folded.cuh"
#include "order.cuh"
#include "products.cuh"
#include "scan.cuh"

struct Grid {
  Divisor fold;     // so many heads share a tile
  int heads;        // the range of Work::head
  int query_heads;  // for each value of Work::head
  int workers;      // how many thread blocks run at once
  Order order;
  Cells cells;

  // Run by a whole warp. Tiles are numbered in slots, as in `Layout::first_slot`. A slot that is no tile gets no rows.
  template <bool OF_KEYS>
  DEVICE Work find(const Layout& layout, int index) const {
    const SideLayout& side = OF_KEYS ? layout.kv : layout.q;
    const auto first_slot = [&](int number) { return side.start(number) * fold.value / ROWS + number; };
    int number = 0, units = layout.count * heads, slots = ceil_div(side.size * fold.value, ROWS);
    if (side.packed) {
      number = search_together(layout.count, index / heads, first_slot);
      units = heads;
      slots = first_slot(number + 1) - first_slot(number);
      index -= first_slot(number) * heads;
      if (index < 0 || index / heads >= slots) return {};
    }
    const int streamed = side.packed ? (OF_KEYS ? layout.q : layout.kv).length(number) : (OF_KEYS ? layout.q : layout.kv).size;
    const int2 found = order.place(index, units, slots, streamed, workers);
    return tile<OF_KEYS>(layout.sequence(number + found.x / heads), found.x % heads, found.y);
  }

  // The tile that has this place among those of its head, from the longest on.
  template <bool OF_KEYS>
  DEVICE Work tile(const Sequence& sequence, int head, int place) const {
    Work work = {sequence, head};
    const Band band = OF_KEYS ? work.sequence.band.transposed() : work.sequence.band;
    const int tiles = ceil_div(band.rows * fold.value, ROWS);
    if (place >= tiles) return {};
    work.row = (OF_KEYS ? place : tiles - 1 - place) * ROWS;
    work.top = fold.into(work.row);
    work.height = fold.into(work.row + ROWS - 1) + 1 - work.top;
    // Streamed queries keep to the slots of dQ, and under a mask anything streamed keeps to its cells.
    const Range seen = band.seen(work.top, work.height);
    const int unit = MASKED ? BLOCK : OF_KEYS ? 16 : 1;
    work.column = seen.start / unit * unit;
    work.blocks = ceil_div(seen.stop - work.column, BLOCK);
    return work;
  }

  template <bool OF_KEYS>
  DEVICE Block next(Scan<OF_KEYS, BLOCK>& scan, const Layout& layout, const Work& work) const {
    return scan.next(layout, cells, work, work.head * query_heads, query_heads);
  }
};
