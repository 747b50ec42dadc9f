// Writes results from registers to contiguous [batch, tokens, heads, dim] tensors.
#pragma once
#include "fragment.cuh"
#include "sequences.cuh"

// A transpose within a quad. Each lane gives its 2 columns of four runs of 8 columns, and lane t gets all of run t.
DEVICE uint4 gather_run(Pair (&x)[4]) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane() & distance;
    UNROLL for (int i = 0; i < 4; i++) {
      if (i & distance) continue;
      const Pair got = __shfl_xor_sync(WARP, upper ? x[i] : x[i + distance], distance);
      x[i] = upper ? got : x[i];
      x[i + distance] = upper ? x[i + distance] : got;
    }
  }
  return {x[0], x[1], x[2], x[3]};
}

// Stores a quad's row, 16 bytes a lane. pair(j) is this lane's part of the columns from 8 j on.
template <int COLUMNS, class Pairs>
DEVICE void store_row(Element* row, int columns, Pairs pair) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j += 4) {
    Pair x[4];
    UNROLL for (int i = 0; i < 4; i++) x[i] = j + i < COLUMNS / 8 ? pair(j + i) : 0;
    const uint4 run = gather_run(x);
    const int column = 8 * (j + lane() % 4);
    if (column < columns) *reinterpret_cast<uint4*>(row + column) = run;
  }
}

// A tensor that a kernel fills.
template <int WIDTH>
struct Target {
  Element* data;

  // Stores a warpgroup's accumulator, times a factor for each row, from this row and column of a sequence on.
  template <int N>
  DEVICE void store(const float (&d)[N], const float (&factor)[2], const SideLayout& side, const Tokens& to, int row,
                    int column = 0) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int own_row = row + thread_row() + 8 * half;
      Element* start = data + side.token_major(to.batch, to.start + own_row, to.head) * WIDTH + column;
      store_row<2 * N>(start, own_row < to.length ? WIDTH - column : 0, [&](int j) {
        return pack(d[4 * j + 2 * half] * factor[half], d[4 * j + 2 * half + 1] * factor[half]);
      });
    }
  }

  // A warp clears all heads of a token.
  DEVICE void clear(const SideLayout& side, int batch, int token) const {
    uint4* start = reinterpret_cast<uint4*>(data + side.token_major(batch, token, 0) * WIDTH);
    NO_UNROLL for (int i = lane(); i < side.heads * (WIDTH / 8); i += 32) start[i] = {};
  }
};
