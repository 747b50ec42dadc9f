// From the products q.k of a tile to its scores: the call's expression, its mask and dropout.
//
// `expression.cuh` is printed for each call by expression.py. Kernels hold a score in multiples of `unit`.
#pragma once
#include "expression.cuh"
#include "fragment.cuh"
#include "sequences.cuh"

constexpr bool LONG_SCORE = SCORE_STEPS > 64, LONG_MASK = MASK_STEPS > 64;  // too long to unroll

// Where an accumulator lies. Its rows are queries, or with TRANSPOSED keys.
template <bool TRANSPOSED>
struct Place {
  const Sequence& sequence;
  int head, row, column;  // its first row and column, counted in the band

  DEVICE Variables<int> at(int down, int across) const {
    down += row, across += column;
    return TRANSPOSED ? sequence.variables(head, across, down) : sequence.variables(head, down, across);
  }

  DEVICE Variables<int> operator[](int i) const { return at(thread_row() + 8 * half_of(i), thread_column() + column_of(i)); }
};

// It must match _features/dropout.py: both hash the seed with the place of a score.
struct Dropout {
  const Offset* seed;
  int threshold;
  float gain;

  DEVICE bool keeps(const Variables<int>& at) const {
    const unsigned by_row = mix(mix(mix(unsigned(__ldg(seed)) + at.batch) + at.head) + at.row);
    const unsigned by_column = mix(mix(mix(unsigned(__ldg(seed + 1)) + at.head) + at.batch) + at.column);
    // This is mix(by_row ^ by_column), with its first step taken a row and a column at a time.
    return int(stir(fold(by_row) ^ fold(by_column)) >> 8) >= threshold;
  }

 private:
  static DEVICE unsigned fold(unsigned word) { return word ^ word >> 16; }
  static DEVICE unsigned mix(unsigned word) { return stir(fold(word)); }

  static DEVICE unsigned stir(unsigned word) {
    word *= 0x7feb352d;
    return fold((word ^ word >> 15) * 0x2c1b3c6d);
  }
};

struct Scores {
  float unit, unit_log2;  // positive
  float slope_factor;     // the derivative of a score by q.k is this times `slope_of`
  float slack;            // in units: how far a score may pass its row's running maximum before the row is rescaled
  Dropout dropout;
  void *d_bias, *d_captured;  // see learning.cuh
  Captured given;

  DEVICE float gain() const { return DROPOUT ? dropout.gain : 1; }

  // Of a row of the output, with the scale of v.
  DEVICE float gain(const Variables<int>& at) const { return gain() * gain_of(given, at); }

  // Turns products into scores.
  template <int N, class At>
  DEVICE void change(float (&s)[N], const At& at) const {
    transform<LONG_SCORE>(s, [&](float product, int i) { return score_of(given, at[i], product); });
  }

  // Sets what the mask hides to -inf. A tile that is `whole` skips the work.
  template <int N, class At>
  DEVICE void mask(float (&s)[N], const At& at, bool whole) const {
    if (MASKED && !whole) transform<LONG_MASK>(s, [&](float x, int i) { return is_visible(given, at[i]) ? x : -INFINITY; });
  }

  template <int N, class At>
  DEVICE void drop(float (&weights)[N], const At& at) const {
    UNROLL for (int i = 0; i < N; i++)
      if (DROPOUT && !dropout.keeps(at[i])) weights[i] = 0;
  }
};
