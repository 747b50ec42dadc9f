// The part that the keys of a sequence have in common, which real models make large.
//
// A row of dS should sum to zero, but delta comes from the rounded output, and in dS K the excess multiplies that common
// part. So dQ is taken as dS (K - centre). Any centre is sound; a good one removes more of the error.
#pragma once
#include "sequences.cuh"

struct Centres {
  static constexpr int SAMPLES = 16, PAIRS = round_up(DIM, 64) / 2;
  Pair* data;  // [sequence][KV head][PAIRS]; null if the rows of dS do not sum to zero

  DEVICE Pair* of(const Layout& layout, int sequence, int head) const {
    return data + ((Offset)sequence * layout.kv.heads + head) * PAIRS;
  }

  // The mean of evenly spaced keys where they agree in sign. Huge keys that a row does not see must not reach it
  // through the centre, so the smallest sample bounds it.
  static DEVICE Pair estimate(const Element* first, Offset token_stride, int length) {
    float2 x[SAMPLES];
    UNROLL for (int i = 0; i < SAMPLES; i++)
      x[i] = unpack(*reinterpret_cast<const Pair*>(first + (2ll * i + 1) * length / (2 * SAMPLES) * token_stride));
    const auto centre = [&](float float2::*part) {
      float sum = 0, low = INFINITY, high = -INFINITY;
      UNROLL for (const float2& pair : x) sum += pair.*part, low = fminf(low, pair.*part), high = fmaxf(high, pair.*part);
      const float mean = fabsf(sum) < INFINITY ? sum / SAMPLES : 0;
      return low > 0 ? fminf(mean, 2 * low) : high < 0 ? fmaxf(mean, 2 * high) : 0;
    };
    return pack(centre(&float2::x), centre(&float2::y));
  }
};
