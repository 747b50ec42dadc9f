// A forward pass in which a tile has the queries of one head, and streams all the keys that they see.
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

  // Run by one warp.
  template <int ROWS, int BLOCK, int BLOCKS>
  DEVICE void hand_out_tiles(Queue<Work, BLOCKS>& queue) const {
    schedule.run<false, ROWS, BLOCK>(layout, queue);
  }

  // Of a tile with room for ROWS, so many rows are loaded.
  template <int ROWS>
  DEVICE int rows_loaded() const { return ROWS; }

  DEVICE Slice queries(const Work& work) const { return q[work.sequence.queries(work.head)]; }

  // `of` is k or v.
  DEVICE Slice keys(const Source& of, const Work& work) const { return of[work.sequence.keys(work.head / layout.group)]; }

  // What the band shows to the rows, in the form that `weigh` takes.
  DEVICE Band view(const Work& work, int row) const { return work.sequence.band; }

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

  // Writes the statistics of the rows, and sets `softmax.factor` to normalise their output.
  DEVICE void finish(OnlineSoftmax& softmax, const Work& work, int row) const {
    results.finish(softmax, scores, layout.q, Place<false>{work.sequence, work.head, row});
  }

  template <int N>
  DEVICE void store(const float (&out)[N], const float (&factor)[2], const Work& work, int row, int column = 0) const {
    results.out.store(out, factor, layout.q, work.sequence.queries(work.head), row, column);
  }

  // Run by each block's spare warps, numbered from 0.
  DEVICE void fill_idle_rows(int warp, int warps) const {
    results.fill_idle_rows(layout, warps * blockIdx.x + warp, warps * gridDim.x);
  }
};
