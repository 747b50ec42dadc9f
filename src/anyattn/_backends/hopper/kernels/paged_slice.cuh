// The keys or values of one sequence in a paged cache. A copy by TMA takes a run of rows that lies within one page.
// Where those runs would be too short, a warp GATHERS the rows itself.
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

  // Rows past the band's end get its last.
  DEVICE const uint4* address(int row) const {
    const int token = of.start + min(row, of.length - 1), entry = pages.size.into(token);
    const Offset in_page = (token - entry * pages.size.value) * cache.token_step + of.head * cache.head_step;
    return cache.data + pages.page(of.batch, entry) * cache.batch_step + in_page;
  }
};

#if GATHERS
// As the other `fill`, but by a whole warp, whose lanes all arrive. Each finds some rows, and eight copy a row together.
template <int ROWS, int COLUMNS, int DEPTH>
DEVICE void fill(Tile<ROWS, COLUMNS>& tile, Gate<DEPTH>& gate, unsigned use, const PagedSlice& from, int row) {
  Offset found[ceil_div(ROWS, 32)];
  UNROLL for (int i = 0; i < ROWS; i += 32) found[i / 32] = (Offset)from.address(row + i + lane());
  Barrier& full = gate.await_empty(use);
  const int down = lane() / 8, run = lane() % 8, count = from.of.length - row - down;
  UNROLL for (int i = 0; i < ROWS; i += 4) {
    const uint4* source = (const uint4*)__shfl_sync(WARP, found[i / 32], i % 32 + down) + run;
    const unsigned to = shared_address(tile.panels[0][down] + 8 * (run ^ (i % 8 + down)));
    UNROLL for (int first = 0; first < COLUMNS; first += 64)
      copy_run(to + 128 * i + 2 * ROWS * first, source + first / 8, i < count && (first + 64 <= COLUMNS || first + 8 * run < COLUMNS));
  }
  full.arrive_after_copies();
}
#else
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
#endif
