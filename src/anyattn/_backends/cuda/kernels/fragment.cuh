// How a warpgroup holds a matrix in its registers.
//
// An accumulator of 64 rows and W columns is `float[W / 2]` in each thread. Element i lies in row
// `thread_row() + 8 * half_of(i)` and column `thread_column() + column_of(i)`. Packed into `Pair[W / 4]` in the same
// order, it can be the left operand of another product.
#pragma once
#include "ptx.cuh"

DEVICE int thread_row() { return threadIdx.x % 128 / 32 * 16 + lane() / 4; }
DEVICE int thread_column() { return lane() % 4 * 2; }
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
