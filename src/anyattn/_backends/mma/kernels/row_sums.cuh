// Centres the keys of dQ = dS K afterwards, from the sums of the rows of dS: see centres.cuh.
#pragma once
#include "centres.cuh"
#include "products.cuh"
#include "scores.cuh"

// What multiplies the sums of dQ and dK. With one key and a row of dS that should sum to zero, dS is only the rounding of
// dP against delta, and dK would add that up over all the queries.
DEVICE float gradient_factor(const Scores& scores, const Centres& centres, const Sequence& sequence) {
  return centres.data && sequence.band.columns == 1 ? 0 : scores.slope_factor;
}

class RowSums {
  float sums[STRIPS][2] = {};

 public:
  DEVICE void add(const Products& ds) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < BLOCK / 2; i++) sums[strip][half_of(i)] += ds[strip][i];
  }

  DEVICE void add(const Packed& ds) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < BLOCK / 4; i++) sums[strip][i % 2] += unpack(ds[strip][i]).x + unpack(ds[strip][i]).y;
  }

  // For the columns of dQ from `first` on. `centre` may be null.
  template <int WIDTH>
  DEVICE void centre(Sums<WIDTH>& dq, const Pair* centre, int first) const {
    UNROLL for (int strip = 0; strip < STRIPS && centre; strip++) {
      const float whole[2] = {quad_sum(sums[strip][0]), quad_sum(sums[strip][1])};
      UNROLL for (int i = 0; i < 8 * steps_of(WIDTH); i += 2) {
        const int column = first + column_of(i) + thread_column();
        const float2 c = unpack(column < DIM ? centre[column / 2] : 0);
        dq[strip][i] -= whole[half_of(i)] * c.x;
        dq[strip][i + 1] -= whole[half_of(i)] * c.y;
      }
    }
  }
};
