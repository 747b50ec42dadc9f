// What the band hides of a warp's scores.
#pragma once
#include "fragment.cuh"
#include "sequences.cuh"

// The columns that a band shows to the rows from `top` to `bottom`.
struct Reach {
  Range of_some, of_all;

  // Rows past the band's end count only with WHOLE_ROWS, since the forward pass never uses those rows.
  template <bool WHOLE_ROWS>
  static DEVICE Reach of(const Band& band, int top, int bottom) {
    const int stop = WHOLE_ROWS && bottom >= band.rows ? 0 : min(band.columns, top + band.high + 1);
    const Range some = top < band.rows ? band.seen(top, bottom + 1 - top) : Range{};
    return {{uniform(some.start), uniform(some.stop)}, {uniform(bottom + band.low), uniform(stop)}};
  }

  DEVICE bool touches(int column, int count) const { return column < of_some.stop && of_some.start < column + count; }
  DEVICE bool covers(int column, int count) const { return of_all.start <= column && column + count <= of_all.stop; }
};

// Sets the scores outside the band to -inf. token(half) is the row of the band for each of the thread's rows.
template <int N, class Token>
DEVICE void hide(float (&s)[N], const Band& band, int column, Token token) {
  UNROLL for (int half = 0; half < 2; half++) {
    const Range seen = band.seen(token(half), 1);
    const int first = seen.start - column - thread_column();
    const unsigned count = token(half) < band.rows ? max(0, seen.stop - seen.start) : 0;
    UNROLL for (int i = 0; i < N; i++)
      if (half_of(i) == half && unsigned(column_of(i) - first) >= count) s[i] = -INFINITY;
  }
}
