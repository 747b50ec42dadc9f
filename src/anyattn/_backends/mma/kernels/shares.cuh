// With too few tiles to fill the card, each tile's keys are split into shares. Every share gives an output and
// statistics of its own, and merge.cu joins them.
#pragma once
#include "sequences.cuh"

struct Shares {
  float* outputs;      // [batch, tokens, heads, count, VALUE_DIM], unwritten for a share that has no keys
  float2* statistics;  // [batch, tokens, heads, count]
  int count, least;    // a share has at least so many blocks of keys, so a short sequence leaves its last shares empty

  // Of a tile's blocks.
  DEVICE Range blocks(int share, int total) const {
    const int each = max(least, ceil_div(total, count));
    return {min(total, share * each), min(total, (share + 1) * each)};
  }
};
