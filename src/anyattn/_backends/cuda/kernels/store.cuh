// Writes results from registers to contiguous [batch, tokens, heads, dim] tensors.
#pragma once
#include "fragment.cuh"
#include "sequences.cuh"

// A transpose within a quad. Each lane gives its 2 columns of four runs of 8 columns, and lane t gets all of run t.
DEVICE uint4 gather_run(Pair (&x)[4]) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_in_quad() & distance;
    UNROLL for (int i = 0; i < 4; i++) {
      if (i & distance) continue;
      const Pair got = across_quad(upper ? x[i] : x[i + distance], distance);
      x[i] = upper ? got : x[i];
      x[i + distance] = upper ? x[i + distance] : got;
    }
  }
  return {x[0], x[1], x[2], x[3]};
}

// Stores a quad's row, 16 bytes a lane. pair(j) is this lane's part of its run j of 8 columns.
// Each 16 columns of the quad lie SPREAD times 16 after the last.
template <int COLUMNS, int SPREAD = 1, class Pairs>
DEVICE void store_row(unsigned short* row, int columns, Pairs pair) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j += 4) {
    Pair x[4];
    UNROLL for (int i = 0; i < 4; i++) x[i] = j + i < COLUMNS / 8 ? pair(j + i) : 0;
    const uint4 run = gather_run(x);
    const int column = 8 * (SPREAD * j + lane_in_quad() + (SPREAD - 1) * (lane_in_quad() & 2));
    const bool is_own = j + 4 <= COLUMNS / 8 || j + lane_in_quad() < COLUMNS / 8;  // another block may have the next run
    if (is_own && column < columns) *reinterpret_cast<uint4*>(row + column) = run;
  }
}

// Stores one of a thread's two rows of an accumulator, times a factor.
template <int SPREAD = 1, int N>
DEVICE void store_half(unsigned short* row, int columns, const float (&d)[N], int half, float factor) {
  store_row<2 * N, SPREAD>(row, columns, [&](int j) {
    return pack(d[4 * j + 2 * half] * factor, d[4 * j + 2 * half + 1] * factor);
  });
}

template <int SPREAD = 1, int N>
DEVICE void store_half(float* row, int columns, const float (&d)[N], int half, float factor) {
  UNROLL for (int i = 2 * half; i < N; i += 4) {
    const int column = i / 8 * 16 * SPREAD + column_of(i % 8);
    if (column < columns) *reinterpret_cast<float2*>(row + column + thread_column()) = {d[i] * factor, d[i + 1] * factor};
  }
}

// A tensor that a kernel fills.
template <int WIDTH, class Stored = Element>
struct Target {
  Stored* data;

  // Stores an accumulator, times a factor for each row, from this row and column of a sequence on.
  template <int SPREAD = 1, int N>
  DEVICE void store(const float (&d)[N], const float (&factor)[2], const SideLayout& side, const Tokens& to, int row,
                    int column = 0) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int own_row = row + thread_row() + 8 * half;
      Stored* start = data + side.token_major(to.batch, to.start + own_row, to.head) * WIDTH + column;
      store_half<SPREAD>(start, own_row < to.length ? WIDTH - column : 0, d, half, factor[half]);
    }
  }

  // A warp clears all heads of a token.
  DEVICE void clear(const SideLayout& side, int batch, int token) const {
    uint4* start = reinterpret_cast<uint4*>(data + side.token_major(batch, token, 0) * WIDTH);
    NO_UNROLL for (int i = lane(); i < side.heads * int(WIDTH * sizeof(Stored) / 16); i += 32) start[i] = {};
  }
};

// dK and dV. To make more tiles, the query heads of a KV head may form several parts, which the host then sums.
struct KeyGradients {
  Target<DIM> dk;
  Target<VALUE_DIM> dv;
  Target<DIM, float> dk_parts;  // [batch, tokens, kv heads, parts, dim], if there is more than one part
  Target<VALUE_DIM, float> dv_parts;
  int parts, heads;  // for each KV head, and in each part

  // `keys.head` counts parts.
  template <int SPREAD = 1, int WIDTH, int N>
  DEVICE void store(const Target<WIDTH>& whole, const Target<WIDTH, float>& part, const float (&d)[N], float factor,
                    SideLayout side, const Tokens& keys, int row, int column = 0) const {
    if (parts == 1) return whole.template store<SPREAD>(d, {factor, factor}, side, keys, row, column);
    side.heads *= parts;
    part.template store<SPREAD>(d, {factor, factor}, side, keys, row, column);
  }
};
