// With RAW, tiles of a float8 cache keep their bytes, and a warp widens them as it reads. That suits decoding, where one
// warp reads each element, and what counts is how many bytes are on their way.
//
// The products are in float16, which one instruction gives, so Q is converted as in formats.cuh. Of each 16 columns, a
// thread gets four neighbours: Q is held in that order, and O comes out in it.
#pragma once
#include "products.cuh"

template <int ROWS, int WIDTH>
struct RawTile : Tile<ROWS, WIDTH / 2> {
  DEVICE float size(int) const { return TOP; }

  template <bool BY_ROWS>
  DEVICE Operand right(int row, int column, int down, int across) {
    const unsigned address = this->planes[0].address(row + lane() % 16, column / 2, down, across / 2);
    Float8s x;
    if (BY_ROWS) {
      unsigned a, b;  // each has two columns of two rows
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(a), "=r"(b) : "r"(address) : "memory");
      x = {__byte_perm(a, b, 0x6420), __byte_perm(a, b, 0x7531)};
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(x.words[0]), "=r"(x.words[1]) : "r"(address) : "memory");
    }
    return {x.halves(0), x.halves(1), x.halves(2), x.halves(3)};
  }
};

// Gives an accumulator of products with a `RawTile` of V its usual order.
template <int N>
DEVICE void restore_columns(float (&d)[N]) {
  UNROLL for (int first = 0; first < N; first += 8)
    UNROLL for (int half = 0; half < 2; half++) {
      float* x = d + first + 2 * half;
      const float own[4] = {x[0], x[4], x[1], x[5]};
      UNROLL for (int i = 0; i < 4; i++) {
        const int holder = lane_of(quad(), i / 2 * 2 + lane_in_quad() / 2);
        const float low = __shfl_sync(WARP, own[i % 2], holder), high = __shfl_sync(WARP, own[2 + i % 2], holder);
        x[i / 2 * 4 + i % 2] = lane_in_quad() % 2 ? high : low;
      }
    }
}
