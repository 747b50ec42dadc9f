// Sets the scores outside a band to -inf. A tile that crosses no edge of the band skips the work.
#pragma once
#include "fragment.cuh"
#include "sequences.cuh"

// The warpgroup's accumulator starts at this row and column of the band. Rows past the band's end are hidden only
// with WHOLE_ROWS, since most kernels never use those rows. It returns false if it has hidden nothing.
template <bool WHOLE_ROWS = false, int N>
DEVICE bool hide(float (&s)[N], const Band& band, int row, int column) {
  const int own_row = row + thread_row(), own_column = column + thread_column();
  const bool right = column + 2 * N > min(band.columns, row + band.high + 1) || (WHOLE_ROWS && row + 64 > band.rows);
  const bool left = column < row + 63 + band.low;
  if (right) {
    int last[2];
    UNROLL for (int half = 0; half < 2; half++) {
      last[half] = min(band.columns - 1, own_row + 8 * half + band.high) - own_column;
      if (WHOLE_ROWS && own_row + 8 * half >= band.rows) last[half] = -1;
    }
    UNROLL for (int i = 0; i < N; i++)
      if (column_of(i) > last[half_of(i)]) s[i] = -INFINITY;
  }
  if (left) {
    const int first = own_row + band.low - own_column;
    UNROLL for (int i = 0; i < N; i++)
      if (column_of(i) - 8 * half_of(i) < first) s[i] = -INFINITY;
  }
  return left || right;
}
