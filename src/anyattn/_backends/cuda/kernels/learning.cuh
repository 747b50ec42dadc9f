// Adds a tile's part to the gradients of the bias and of captured tensors. _backends/sums.py has the form of the sums.
//
// Atomic additions are slow, most of all to one address. So a thread first sums each run of terms that go to the same
// element, and takes its scores in the order that makes those runs long.
#pragma once
#include "scores.cuh"

template <bool TRANSPOSED>
class Learning {
  struct Run {
    void* sums;
    bool in_any_order;
    GradientOffset offset = 0;
    float sum = 0;
  } runs[GRADIENTS > 0 ? GRADIENTS : 1];

 public:
  // The element of an accumulator to take as number k of N.
  template <int N>
  static constexpr int order(int k) {
    constexpr bool DOWN = TRANSPOSED ? LEARNS_BY_COLUMN : LEARNS_BY_ROW, ACROSS = TRANSPOSED ? LEARNS_BY_ROW : LEARNS_BY_COLUMN;
    const int by_rows = k % (N / 2) / 2 * 4 + k / (N / 2) * 2 + k % 2;
    const int by_pairs = (k / 4 + DOWN * (k % 2)) % (N / 4) * 4 + k % 2 * 2 + k / 2 % 2;  // on a column, or a diagonal
    return GRADIENTS == 0 ? k : ACROSS ? by_pairs : by_rows;
  }

  DEVICE void add(const Scores& scores, const Variables<int>& at, float product, float d_score) {
    for_gradients(scores.given, at, product, [&](int n, int target, bool in_any_order, GradientOffset offset, float slope) {
      Run& run = runs[n];
      run.sums = target == 0 ? scores.d_bias : scores.d_captured;
      run.in_any_order = in_any_order;
      if (offset != run.offset) {
        send(run);
        run.offset = offset;
        run.sum = 0;
      }
      run.sum += d_score == 0 ? 0 : d_score * slope;  // the slope of a hidden score may be anything
    });
  }

  // Run by a whole warp.
  DEVICE void finish() {
    UNROLL for (int n = 0; n < GRADIENTS; n++) {
      Run& run = runs[n];
      if (__all_sync(WARP, run.offset == __shfl_sync(WARP, run.offset, 0))) {
        UNROLL for (int distance = 1; distance < 32; distance *= 2) run.sum += __shfl_xor_sync(WARP, run.sum, distance);
        if (lane() > 0) run.sum = 0;
      }
      send(run);
    }
  }

 private:
  static DEVICE void send(const Run& run) {
    if (run.sum == 0) return;
    if (!run.in_any_order) return add_to(static_cast<float*>(run.sums) + run.offset, run.sum);
    const int bits = __float_as_int(run.sum), field = bits >> 23 & 255, exponent = max(field, 1);
    const Offset mantissa = Offset(bits & 0x7fffff | (field > 0) << 23) << exponent % 8;
    const bool negative = bits < 0 && field < 255;  // infinities must not cancel
    add_to(static_cast<Offset*>(run.sums) + 32ll * run.offset + exponent / 8, negative ? -mantissa : mantissa);
  }
};
