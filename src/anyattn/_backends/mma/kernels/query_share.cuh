// What a tile of keys adds to dQ: dS (K - centre). It sums over the keys of all warps, so dS' goes through shared memory.
#pragma once
#include "products.cuh"
#include "query_sums.cuh"

using ScoreGradients = Plane<ROWS, BLOCK>;

// The warps form a grid over the share: DOWN along its queries and ACROSS along the head dim.
template <int DOWN>
struct ShareGrid {
  static constexpr int ACROSS = WARPS / DOWN, STEPS = ceil_div(DIM, 16);
  static constexpr int HEIGHT = BLOCK / 16 / DOWN, WIDTH = ceil_div(STEPS, ACROSS);  // of a warp's part, in squares
  static constexpr int COST = HEIGHT == 0 ? 1 << 30 : 3 * HEIGHT * WIDTH + 4 * (HEIGHT + WIDTH);  // products and loads
};

template <int DOWN, class Other>
using Cheaper = ShareGrid<(ShareGrid<DOWN>::COST < Other::COST) ? DOWN : WARPS / Other::ACROSS>;

class QueryShare : Cheaper<4, Cheaper<2, ShareGrid<1>>> {
  Fragment centres[WIDTH];

  static DEVICE int row() { return threadIdx.x / 32 / ACROSS * 16 * HEIGHT; }
  static DEVICE int step() { return threadIdx.x / 32 % ACROSS; }
  static DEVICE bool has(int n) { return ACROSS * (n + 1) <= STEPS || step() + ACROSS * n < STEPS; }

 public:
  // `centre` may be null.
  DEVICE QueryShare(const Pair* centre) {
    UNROLL for (int n = 0; n < WIDTH; n++) {
      centres[n] = centre && has(n) ? repeated_row(centre + 8 * (step() + ACROSS * n)) : Fragment{};
    }
  }

  // `sums` are those of the block's first query, and `queries` exist from that one on.
  template <class Keys>
  DEVICE void add(ScoreGradients& ds, Keys& keys, float* sums, int queries) const {
    float dq[HEIGHT][WIDTH][8] = {};
    UNROLL for (int k = 0; k < ROWS; k += 16) {
      Fragment left[HEIGHT];
      UNROLL for (int m = 0; m < HEIGHT; m++) left[m] = load_left<true>(ds, 0, row(), k, 16 * m);
      UNROLL for (int n = 0; n < WIDTH; n++) {
        if (!has(n)) continue;
        Fragment right = load_right<true>(keys, 0, 16 * step(), k, 16 * ACROSS * n);
        UNROLL for (int i = 0; i < sizeof(right) / sizeof(Pair); i++) right.x[i] = subtract(right.x[i], centres[n].x[i]);
        UNROLL for (int m = 0; m < HEIGHT; m++) multiply<true, true>(dq[m][n], left[m], right);
      }
    }
    sums += row() / 16 * 32 * QuerySums::ELEMENTS + 256 * step();
    UNROLL for (int m = 0; m < HEIGHT; m++)
      UNROLL for (int n = 0; n < WIDTH; n++)
        if (has(n) && row() + 16 * m < queries)
          UNROLL for (int i = 0; i < 8; i++) add_to(sums + 32 * (m * QuerySums::ELEMENTS + 8 * ACROSS * n + i), dq[m][n][i]);
  }
};
