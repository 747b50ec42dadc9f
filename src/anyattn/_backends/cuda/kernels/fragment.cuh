// How threads hold a matrix in their registers: a warp has 16 rows, or with BY_WARPGROUP a warpgroup 64.
//
// An accumulator of W columns is `float[W / 2]` in each thread. Element i lies in row
// `thread_row() + 8 * half_of(i)` and column `thread_column() + column_of(i)`. Packed into `Pair[W / 4]` in the same
// order, it can be the left operand of another product.
#pragma once
#include "ptx.cuh"

DEVICE int warp_row() { return BY_WARPGROUP ? threadIdx.x % 128 / 32 * 16 : 0; }
DEVICE int thread_row() { return warp_row() + quad(); }
DEVICE int thread_column() { return lane_in_quad() * 2; }
constexpr int half_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <int N>
DEVICE void scale_rows(float (&d)[N], const float (&factor)[2]) {
  UNROLL for (int i = 0; i < N; i++) d[i] *= factor[half_of(i)];
}

template <int N>
DEVICE void pack(Pair (&to)[N], const float (&from)[2 * N]) {
  UNROLL for (int i = 0; i < N; i++) to[i] = pack(from[2 * i], from[2 * i + 1]);
}

// Replaces each element i of two accumulators by the pair that change(a[i], b[i], i) returns, in the order order(k).
//
// Unrolled, a long expression would take minutes to compile. With ROLLED a loop takes four elements at a time, and moves
// the others up, since registers cannot be indexed.
template <bool ROLLED, int N, class Order, class Change>
DEVICE void transform(float (&a)[N], float (&b)[N], Order order, Change change) {
  if constexpr (ROLLED) {
    NO_UNROLL for (int first = 0; first < N; first += 4) {
      float2 found[4];
      UNROLL for (int i = 0; i < 4; i++) found[i] = change(a[i], b[i], first + i);
      UNROLL for (int i = 0; i < N; i++) {
        a[i] = i < N - 4 ? a[i + 4] : found[i % 4].x;
        b[i] = i < N - 4 ? b[i + 4] : found[i % 4].y;
      }
    }
  } else {
    UNROLL for (int k = 0; k < N; k++) {
      const int i = order(k);
      const float2 found = change(a[i], b[i], i);
      a[i] = found.x;
      b[i] = found.y;
    }
  }
}

// The same for one accumulator.
template <bool ROLLED, int N, class Change>
DEVICE void transform(float (&a)[N], Change change) {
  float unused[N] = {};
  transform<ROLLED>(a, unused, [](int k) { return k; }, [&](float x, float, int i) { return float2{change(x, i), 0}; });
}
