// The keys or values of one sequence in a paged cache. A copy takes a run of rows that lies within one page.
#pragma once
#include "pages.cuh"
#include "tiles.cuh"

struct PagedSlice {
  const Source& cache;
  const Pages& pages;
  int run;
  Tokens of;  // `of.batch` is the sequence

  // The sequence's tokens in the page of this row, numbered as in the band. Rows past the band's end get its last page.
  DEVICE Slice around(int row) const {
    const int entry = pages.size.into(of.start + min(row, of.length - 1)), first = entry * pages.size.value - of.start;
    Slice found = cache[{0, min(pages.size.value, of.length - first), of.head, int(pages.page(of.batch, entry))}];
    found.first -= first;
    return found;
  }
};

// As the other `fill`, but by a whole warp, in which each lane copies one run.
template <int ROWS, int COLUMNS, int DEPTH>
DEVICE void fill(Tile<ROWS, COLUMNS>& tile, Gate<DEPTH>& gate, unsigned use, const PagedSlice& from, int row) {
  const int own = lane() * from.run;
  const Slice page = from.around(row + min(own, ROWS - 1));
  Barrier& full = gate.await_empty(use);
  if (lane() == 0) full.expect(sizeof(tile));
  __syncwarp();
  UNROLL for (int i = 0; i < tile.PANELS; i++)
    if (own < ROWS) page.copy(tile.panels[i][own], full, row + own, 64 * i);
}
