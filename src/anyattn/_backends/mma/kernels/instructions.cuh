// Products of 16 x 16 matrices, from sm75 on. instructions_sm70.cuh has the same functions for the V100.
//
// Each `load` takes the square that starts at (row + down, column + across) of a plane, as `Plane::place` does.
#pragma once
#include "plane.cuh"

// A thread's part of a left or of a right operand.
struct Fragment {
  Pair x[4];
};

template <bool TRANSPOSES>
DEVICE Fragment load_matrices(unsigned address) {
  Fragment f;
  if (TRANSPOSES)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x[0]), "=r"(f.x[1]), "=r"(f.x[2]), "=r"(f.x[3]) : "r"(address) : "memory");
  return f;
}

// Its four 8 x 8 quarters go down the square first, or across it first.
template <bool DOWN_FIRST, bool TRANSPOSES, class Plane>
DEVICE Fragment load_square(Plane& plane, int row, int column, int down, int across) {
  const int first = lane() & 8, second = lane() / 16 * 8;
  return load_matrices<TRANSPOSES>(
      plane.address(row + lane() % 8 + (DOWN_FIRST ? first : second), column + (DOWN_FIRST ? second : first), down, across));
}

// The product sums over the plane's columns, or with BY_ROWS over its rows.
template <bool BY_ROWS, class Plane>
DEVICE Fragment load_left(Plane& plane, int row, int column, int down, int across) {
  return load_square<!BY_ROWS, BY_ROWS>(plane, row, column, down, across);
}

template <bool BY_ROWS, class Plane>
DEVICE Fragment load_right(Plane& plane, int row, int column, int down, int across) {
  return load_square<BY_ROWS, BY_ROWS>(plane, row, column, down, across);
}

// From 16 columns of a packed accumulator.
DEVICE Fragment as_left(const Pair* p) { return {p[0], p[1], p[2], p[3]}; }

// What load_right<true> gives for a square in which every row holds these 16 elements.
DEVICE Fragment repeated_row(const Pair* row) {
  const auto twice = [&](int column) { return reinterpret_cast<const unsigned short*>(row)[column] * 0x10001u; };
  return {twice(quad()), twice(quad()), twice(quad() + 8), twice(quad() + 8)};
}

// Adds the product to 16 columns of an accumulator. The flags say how each operand was loaded.
template <bool LEFT_BY_ROWS, bool RIGHT_BY_ROWS>
DEVICE void multiply(float* d, const Fragment& a, const Fragment& b) {
  UNROLL for (int n = 0; n < 2; n++, d += 4) {
#if SM >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[2 * n]), "r"(b.x[2 * n + 1]));
#else
    UNROLL for (int k = 0; k < 2; k++)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a.x[2 * k]), "r"(a.x[2 * k + 1]), "r"(b.x[2 * n + k]));
#endif
  }
}
