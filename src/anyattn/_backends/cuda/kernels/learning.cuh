// Adds a tile's part to the gradients of the bias and of captured tensors. _backends/sums.py has the form of the sums.
//
// Atomic additions are slow, most of all to one address, so terms that go to the same element are summed on chip first.
// `add` takes each element of an accumulator of N, in the sequence that `order` gives. A whole warp then runs `finish`.
#pragma once
#include "scores.cuh"

// Terms on their way to one element of a gradient.
struct Run {
  void* sums;
  bool in_any_order;
  GradientOffset offset = 0;
  float sum = 0;

  DEVICE void aim(const Scores& scores, int target, bool exactly) {
    sums = target == 0 ? scores.d_bias : scores.d_captured;
    in_any_order = exactly;
  }

  DEVICE void send() const {
    if (sum == 0) return;
    if (!in_any_order) return add_to(static_cast<float*>(sums) + offset, sum);
    const int bits = __float_as_int(sum), field = bits >> 23 & 255, exponent = max(field, 1);
    const Offset mantissa = Offset(bits & 0x7fffff | (field > 0) << 23) << exponent % 8;
    const bool negative = bits < 0 && field < 255;  // infinities must not cancel
    add_to(static_cast<Offset*>(sums) + 32ll * offset + exponent / 8, negative ? -mantissa : mantissa);
  }
};

// The slope of a hidden score may be anything.
DEVICE float learned_term(float d_score, float slope) { return d_score == 0 ? 0 : d_score * slope; }

// In general a thread sums each run of terms with one offset, and takes its scores in the order that makes runs long.
template <bool TRANSPOSED, int N, bool BY_DIAGONAL = LEARNS_BY_DISTANCE && !LONG_SCORE>
class Learning {
  Run runs[GRADIENTS > 0 ? GRADIENTS : 1];

 public:
  static constexpr int order(int k) {
    constexpr bool DOWN = TRANSPOSED ? LEARNS_BY_COLUMN : LEARNS_BY_ROW, ACROSS = TRANSPOSED ? LEARNS_BY_ROW : LEARNS_BY_COLUMN;
    const int by_rows = k % (N / 2) / 2 * 4 + k / (N / 2) * 2 + k % 2;
    const int by_pairs = (k / 4 + DOWN * (k % 2)) % (N / 4) * 4 + k % 2 * 2 + k / 2 % 2;  // on a column, or a diagonal
    return GRADIENTS == 0 ? k : ACROSS ? by_pairs : by_rows;
  }

  DEVICE void add(const Scores& scores, const Place<TRANSPOSED>& at, int i, float product, float d_score) {
    for_gradients(scores.given, at[i], product, [&](int n, int target, bool in_any_order, GradientOffset offset, float slope) {
      Run& run = runs[n];
      run.aim(scores, target, in_any_order);
      if (offset != run.offset) {
        run.send();
        run.offset = offset;
        run.sum = 0;
      }
      run.sum += learned_term(d_score, slope);
    });
  }

  DEVICE void finish(const Scores&, const Place<TRANSPOSED>&) {
    UNROLL for (int n = 0; n < GRADIENTS; n++) {
      Run& run = runs[n];
      if (__all_sync(WARP, run.offset == __shfl_sync(WARP, run.offset, 0))) {
        run.sum = warp_sum(run.sum);
        if (lane() > 0) run.sum = 0;
      }
      run.send();
    }
  }
};

// Where the offsets depend only on the distance from query to key, a warp sums each of its diagonals.
template <bool TRANSPOSED, int N>
class Learning<TRANSPOSED, N, true> {
  // Entry m is a thread's sum on the diagonal 8 (m - 2) + thread_column() + parity - quad().
  static constexpr int ENTRIES = round_up(N / 4 + 2, 4);
  float sums[GRADIENTS > 0 ? GRADIENTS : 1][2][ENTRIES + 1] = {};

 public:
  static constexpr int order(int k) { return k; }

  DEVICE void add(const Scores& scores, const Place<TRANSPOSED>& at, int i, float product, float d_score) {
    for_gradients(scores.given, at[i], product, [&](int n, int, bool, GradientOffset, float slope) {
      sums[n][i % 2][i / 4 - half_of(i) + 2] += learned_term(d_score, slope);
    });
  }

  DEVICE void finish(const Scores& scores, const Place<TRANSPOSED>& at) {
    UNROLL for (int first = 0; first < ENTRIES; first += 4) {
      const Variables<int> on_diagonal = at.at(warp_row(), 8 * (first + lane_in_quad() - 2) + quad());
      for_gradients(scores.given, on_diagonal, 0, [&](int n, int target, bool in_any_order, GradientOffset offset, float) {
        // Quad q gathers the diagonals 8 (m - 2) + q. Then each of its lanes sums one of four.
        float x[4] = {};
        UNROLL for (int m = first; m < first + 4 && m < N / 4 + 2; m++)
          UNROLL for (int parity = 0; parity < 2; parity++) {
            const int column = thread_column() + parity;
            x[m % 4] += __shfl_sync(WARP, column < quad() ? sums[n][parity][m + 1] : sums[n][parity][m],
                                    lane_of(column - quad() & 7, lane_in_quad()));
          }
        UNROLL for (int distance = 2; distance > 0; distance--) {
          const bool upper = lane_in_quad() & distance;
          UNROLL for (int i = 0; i < distance; i++)
            x[i] = (upper ? x[i + distance] : x[i]) + across_quad(upper ? x[i] : x[i + distance], distance);
        }
        Run run;
        run.aim(scores, target, in_any_order);
        run.offset = offset;
        run.sum = x[0];
        run.send();
      });
    }
  }
};
