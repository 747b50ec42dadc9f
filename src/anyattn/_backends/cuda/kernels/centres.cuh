// Estimates the offset that the keys of a sequence have in common, which is large in real models.
//
// A row of dS should sum to zero, but delta comes from the rounded output, so a remainder is left. In dS K it
// multiplies the common offset. So dQ is computed as dS (K - centre). That is correct for any centre, and a good one
// cuts the error.
#pragma once
#include "sequences.cuh"

struct Centres {
  static constexpr int SAMPLES = 16, PAIRS = round_up(DIM, 64) / 2;
  Pair* data;  // [sequence][KV head][PAIRS]; null if the rows of dS do not sum to zero

  DEVICE Pair* of(const Layout& layout, int sequence, int head) const {
    return data + ((Offset)sequence * layout.kv.heads + head) * PAIRS;
  }

  // The mean of evenly spaced keys, in each column where they all have one sign, and else 0. It is limited to twice the
  // smallest sample, so that a huge key cannot spoil the dQ of a query that does not see it.
  // key(n) is the address of a pair of columns.
  template <class Key>
  static DEVICE Pair estimate(int length, Key key) {
    float2 x[SAMPLES];
    UNROLL for (int i = 0; i < SAMPLES; i++) x[i] = Elements<2>::at(key((2ll * i + 1) * length / (2 * SAMPLES))).two(0);
    const auto centre = [&](float float2::*part) {
      float sum = 0, low = INFINITY, high = -INFINITY;
      UNROLL for (const float2& pair : x) {
        sum += pair.*part;
        low = fminf(low, pair.*part);
        high = fmaxf(high, pair.*part);
      }
      const float mean = fabsf(sum) < INFINITY ? sum / SAMPLES : 0;
      return low > 0 ? fminf(mean, 2 * low) : high < 0 ? fmaxf(mean, 2 * high) : 0;
    };
    return pack(centre(&float2::x), centre(&float2::y));
  }

  static DEVICE Pair estimate(const Element* first, Offset token_stride, int length) {
    return estimate(length, [&](int n) { return first + n * token_stride; });
  }
};
