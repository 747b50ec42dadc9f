// The functions of instructions.cuh, for the V100.
//
// Its instruction makes four separate 8 x 8 products, each in eight lanes: 4 n to 4 n + 3, and those plus 16. Here they
// are the quarters of a 16 x 16 square. Which rows and columns a quarter gets is up to the loads. They are chosen so
// that a lane's results lie as on later cards, once `quad` and `lane_in_quad` have renumbered the lanes.
#pragma once
#include "plane.cuh"

// Four operands of the instruction, each for four terms of the sum.
struct Fragment {
  Pair x[8];
};

template <class Plane>
DEVICE Fragment load_row(Plane& plane, int row, int column, int down, int across) {
  const uint4 a = plane.template at<uint4>(row, column, down, across);
  const uint4 b = plane.template at<uint4>(row, column, down, across + 8);
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

// Two pairs from every fourth row.
template <class Plane>
DEVICE Fragment load_columns(Plane& plane, int row, int first, int second, int down, int across) {
  Fragment f;
  UNROLL for (int i = 0; i < 8; i++)
    f.x[i] = plane.template at<Pair>(row + lane() % 4 + i / 2 % 2 * 4, i % 2 ? second : first, down + i / 4 * 8, across);
  return f;
}

template <bool BY_ROWS, class Plane>
DEVICE Fragment load_left(Plane& plane, int row, int column, int down, int across) {
  if (BY_ROWS) return load_columns(plane, row, column + (quad() & 6), column + (quad() & 6) + 8, down, across);
  return load_row(plane, row + quad() + (lane() & 2) * 4, column, down, across);
}

// The first of the four columns of the result for which this lane and its three neighbours give the right operand.
DEVICE int own_columns() { return lane() / 16 * 8 + (lane() & 4); }

template <bool BY_ROWS, class Plane>
DEVICE Fragment load_right(Plane& plane, int row, int column, int down, int across) {
  if (BY_ROWS) return load_columns(plane, row, column + own_columns(), column + own_columns() + 2, down, across);
  return load_row(plane, row + own_columns() + lane() % 4, column, down, across);
}

// A lane needs all 16 columns of one of its two rows, so the lanes of a quad exchange what they hold.
DEVICE Fragment as_left(const Pair* p) {
  const bool lower_row = lane_in_quad() & 1, later_columns = lane_in_quad() & 2;
  Fragment f;
  UNROLL for (int n = 0; n < 2; n++) {
    const Pair got = across_quad(lower_row ? p[2 * n] : p[2 * n + 1], 1);
    const Pair own[2] = {lower_row ? got : p[2 * n], lower_row ? p[2 * n + 1] : got};
    UNROLL for (int i = 0; i < 2; i++) {
      const Pair other = across_quad(own[i], 2);
      f.x[4 * n + i] = later_columns ? other : own[i];
      f.x[4 * n + 2 + i] = later_columns ? own[i] : other;
    }
  }
  return f;
}

DEVICE Fragment repeated_row(const Pair* row) {
  const Pair a = row[own_columns() / 2], b = row[own_columns() / 2 + 1];
  return {a, b, a, b, a, b, a, b};
}

#define MULTIPLY(LAYOUTS)                                                                                             \
  asm("mma.sync.aligned.m8n8k4." LAYOUTS ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, "   \
      "{%0, %1, %2, %3, %4, %5, %6, %7};"                                                                             \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])                \
      : "r"(a.x[k]), "r"(a.x[k + 1]), "r"(b.x[k]), "r"(b.x[k + 1]))

template <bool LEFT_BY_ROWS, bool RIGHT_BY_ROWS>
DEVICE void multiply(float* d, const Fragment& a, const Fragment& b) {
  static_assert(RIGHT_BY_ROWS || !LEFT_BY_ROWS);
  UNROLL for (int k = 0; k < 8; k += 2) {
    if (LEFT_BY_ROWS) MULTIPLY("col.row");
    else if (RIGHT_BY_ROWS) MULTIPLY("row.row");
    else MULTIPLY("row.col");
  }
}
