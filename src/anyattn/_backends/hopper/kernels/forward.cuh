// What the two forward kernels share: their parameters, and writing the results of a row.
#pragma once
#include "mask.cuh"
#include "results.cuh"
#include "schedule.cuh"
#include "softmax.cuh"
#include "tiles.cuh"

struct Forward {
  Source q, k, v;
  Layout layout;
  Schedule schedule;
  Results results;
  Scores scores;

  // Turns a block's products into the weights that multiply V. It returns as `OnlineSoftmax::advance` does.
  template <int N, class Blocks>
  DEVICE bool weigh(float (&s)[N], OnlineSoftmax& softmax, const Work& work, const Band& band, int row, const Blocks& walk) const {
    const Place<false> at = {work.sequence, work.head, row, walk.column()};
    scores.change(s, at);
    hide(s, band, row, walk.column());
    scores.mask(s, at, walk.is_whole());
    const bool grew = softmax.advance(s, scores);
    scores.drop(s, at);
    return grew;
  }

  // Writes the statistics of a warpgroup's rows, from `row` on. Sets `softmax.factor` to normalise their output.
  DEVICE void finish(OnlineSoftmax& softmax, const Tokens& queries, int row) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const float2 stats = softmax.finish(half, scores, results.sink(queries.head));
      const int own_row = row + thread_row() + 8 * half;
      const Offset at = layout.q.head_major(queries.batch, queries.start + own_row, queries.head);
      if (lane() % 4 == 0 && own_row < queries.length) results.write(at, stats);
    }
  }

  // Run by each block's spare warps, numbered from 0.
  DEVICE void fill_idle_rows(int warp, int warps) const {
    results.fill_idle_rows(layout, warps * blockIdx.x + warp, warps * gridDim.x);
  }
};
