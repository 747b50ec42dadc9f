// What a backward kernel knows of each query before it starts.
#pragma once
#include "ptx.cuh"

// Small probabilities would lose bits in float16, so there they are multiplied by P_SCALE.
constexpr int P_SCALE_LOG2 = FLOAT16 ? 14 : 0;
constexpr float P_SCALE = 1 << P_SCALE_LOG2;

// The forward pass's statistics and their gradient, laid out [batch, heads, rows] as `d_sinks` is.
struct Saved {
  const float *shift, *log_sum;
  const float *d_lse, *sinks;  // either may be null
  float* d_sinks;

  DEVICE float lse_gradient(Offset at) const { return d_lse ? d_lse[at] : 0; }

  // A sink is a key with a zero value, so its dP is zero.
  DEVICE void differentiate_sink(Offset at, int head, float delta) const {
    if (sinks) d_sinks[at] = log_sum[at] == -INFINITY ? 0 : -delta * expf(sinks[head] - shift[at] - log_sum[at]);
  }
};

// Four terms for each query, laid out in the same way. prepare.cu writes the last three.
struct Statistics {
  float* shift;
  float* log_sum;  // a copy of the forward pass's, with 0 for a query that sees no key
  float* offset;   // log2 of the softmax's denominator, less P_SCALE_LOG2
  float* delta;    // O.dO less the gradient of the LSE
};
