// What a backward kernel knows of each query before it starts.
#pragma once

// Small probabilities would lose bits in float16, so there they are multiplied by P_SCALE.
constexpr int P_SCALE_LOG2 = FLOAT16 ? 14 : 0;
constexpr float P_SCALE = 1 << P_SCALE_LOG2;

// Four terms for each query, laid out [batch, heads, rows]. prepare.cu writes the last three.
struct Statistics {
  float* shift;
  float* log_sum;  // a copy of the forward pass's, with 0 for a query that sees no key
  float* offset;   // log2 of the softmax's denominator, less P_SCALE_LOG2
  float* delta;    // O.dO less the gradient of the LSE
};
