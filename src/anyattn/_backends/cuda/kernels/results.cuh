// What a forward pass writes.
#pragma once
#include "store.cuh"

struct Results {
  Target<VALUE_DIM> out;
  float *shift, *log_sum;
  const float* sinks;  // may be null
  Offset* report;      // pinned host memory for reporting bad lengths. Null if the host has checked them

  DEVICE const float* sink(int head) const { return sinks ? sinks + head : nullptr; }

  DEVICE void write(Offset at, float2 statistics) const {
    shift[at] = statistics.x;
    log_sum[at] = statistics.y;
  }

  // Writes the statistics of an accumulator's rows, and sets `softmax.factor` to normalise their output.
  template <class Softmax, class Scores, class Place>
  DEVICE void finish(Softmax& softmax, const Scores& scores, const SideLayout& side, const Place& place) const {
    const Tokens queries = place.sequence.queries(place.head);
    UNROLL for (int half = 0; half < 2; half++) {
      const float2 statistics = softmax.finish(half, scores, place[2 * half], sink(queries.head));
      const int own_row = place.row + thread_row() + 8 * half;
      const Offset at = side.head_major(queries.batch, queries.start + own_row, queries.head);
      if (lane_in_quad() == 0 && own_row < queries.length) write(at, statistics);
    }
  }

  // Checks the lengths, and writes the results of padding and of queries that see no key.
  // The work is shared by `warps` warps, of which this is number `warp`.
  DEVICE void fill_idle_rows(const Layout& layout, int warp, int warps) const {
    if (report) layout.check(32 * warp + lane(), 32 * warps, report);
    layout.for_idle_tokens<false>(warp, warps, [&](int batch, int token, bool is_padding) {
      out.clear(layout.q, batch, token);
      NO_UNROLL for (int head = lane(); head < layout.q.heads; head += 32) {
        const Offset at = layout.q.head_major(batch, token, head);
        const bool has_sink = sinks && !is_padding && sinks[head] != -INFINITY;
        shift[at] = has_sink ? sinks[head] : 0;
        log_sum[at] = has_sink ? 0 : -INFINITY;
      }
    });
  }
};
