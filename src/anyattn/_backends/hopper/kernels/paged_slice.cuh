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

// As `SliceRows`, but a whole warp finds and copies them.
#if GATHERS
// Each lane finds some rows, eight copy a whole row together, and all arrive.
template <int ROWS>
struct PagedRows {
  Offset found[ceil_div(ROWS, 32)];
  int count;

  DEVICE PagedRows(const PagedSlice& from, int row) : count(from.of.length - row) {
    UNROLL for (int i = 0; i < ROWS; i += 32) found[i / 32] = (Offset)from.address(row + i + lane());
  }

  template <int COLUMNS>
  DEVICE void copy(Tile<ROWS, COLUMNS>& tile, Barrier& full) const {
    const int down = lane() / 8, run = lane() % 8;
    UNROLL for (int i = 0; i < ROWS; i += 4) {
      const uint4* source = (const uint4*)__shfl_sync(WARP, found[i / 32], i % 32 + down) + run;
      const unsigned to = shared_address(tile.panels[0][down] + 8 * (run ^ (i % 8 + down)));
      UNROLL for (int first = 0; first < COLUMNS; first += 64)
        copy_run(to + 128 * i + 2 * ROWS * first, source + first / 8, i < count - down && (first + 64 <= COLUMNS || first + 8 * run < COLUMNS));
    }
    full.arrive_after_copies();
  }
};
#else
// Each lane finds one run.
template <int ROWS>
struct PagedRows {
  Slice own;
  int run, row;

  DEVICE PagedRows(const PagedSlice& from, int row) : own(from.around(row + min(lane() * from.run, ROWS - 1))), run(from.run), row(row) {}

  // TMA reads uniform registers. A lane that is not `elected` moves its coordinates there anew for each panel, which
  // is the quicker way only for a narrow tile.
  template <int COLUMNS>
  DEVICE void copy(Tile<ROWS, COLUMNS>& tile, Barrier& full, int column = 0) const {
    const auto copy_panels = [&](const Slice& page, int down) {
      UNROLL for (int i = 0; i < tile.PANELS; i++) page.copy(tile.panels[i][down], full, row + down, column + 64 * i);
    };
    if (lane() == 0) full.expect(sizeof(tile));
    __syncwarp();
    if (tile.PANELS <= 2) {
      if (lane() * run < ROWS) copy_panels(own, lane() * run);
      return;
    }
    NO_UNROLL for (int finder = 0; finder * run < ROWS; finder++) {
      const auto found = [&](int x) { return __shfl_sync(WARP, x, finder); };
      const Slice page = {own.map, found(own.first), found(own.low), found(own.high)};
      if (elected()) copy_panels(page, finder * run);
    }
  }
};
#endif

template <int ROWS>
DEVICE PagedRows<ROWS> find_rows(const PagedSlice& from, int row) { return {from, row}; }
