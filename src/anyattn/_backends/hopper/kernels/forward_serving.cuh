// A forward pass over a long or a paged cache. Heads share a tile as in folded.cuh, and its keys may be split as in
// shares.cuh. forward_plain.cuh says what each function does. No mask but a band is possible.
#pragma once
#include "band.cuh"
#include "ending.cuh"
#include "paged_slice.cuh"
#include "schedule.cuh"

static_assert(!MASKED);

// As a `Slice`, whose map has one more dimension for the heads. Its rows are folded.
struct FoldedSlice {
  Slice tokens;
  const Divisor& fold;

  DEVICE void copy(void* to, Barrier& barrier, int row, int column) const {
    const int token = fold.into(row);
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 ::"r"(shared_address(to)), "l"(tokens.map), "r"(barrier.address()), "r"(column),
                 "r"(row - token * fold.value), "r"(tokens.coordinate(token)), "r"(tokens.low), "r"(tokens.high) : "memory");
  }
};

struct Serving {
  Source q, k, v;
  Layout layout;
  Schedule schedule;
  Divisor fold;
  int height;   // tokens in a tile
  Divisor run;  // keys that one copy takes from a page. Blocks start at a multiple of it
  Pages pages;
  Shares shares;
  Results results;
  Scores scores;

  template <int ROWS, int BLOCK, int BLOCKS>
  DEVICE void hand_out_tiles(Queue<Work, BLOCKS>& queue) const {
    if (shares.most > 1) hand_out_shares<BLOCK>(queue);
    else schedule.run<false, ROWS, BLOCK>(layout, queue, height, [&](Work& work) { fit<BLOCK>(work, {0, 1}); });
  }

  template <int ROWS>
  DEVICE int rows_loaded() const { return height * fold.value; }

  DEVICE FoldedSlice queries(const Work& work) const { return {q[work.sequence.queries(work.head * fold.value)], fold}; }

  DEVICE auto keys(const Source& of, const Work& work) const {
    const Tokens tokens = layout.keys(work.sequence, work.head * fold.value / layout.group);
    if constexpr (PAGED) return PagedSlice{of, pages, run.value, tokens};
    else return of[tokens];
  }

  DEVICE Reach view(const Work& work, int row) const {
    return Reach::of<false>(work.sequence.band, fold.into(row), fold.into(row + 63));
  }

  template <int N, class Blocks>
  DEVICE bool weigh(float (&s)[N], OnlineSoftmax& softmax, const Work& work, const Reach& reach, int row, const Blocks& walk) const {
    const Strip at = strip(work, row, walk.column());
    scores.change(s, at);
    if (!reach.covers(at.column, 2 * N)) hide(s, work.sequence.band, at.column, [&](int half) { return at.token(half); });
    const bool grew = softmax.advance(s, scores);
    scores.drop(s, at);
    return grew;
  }

  DEVICE void finish(OnlineSoftmax& softmax, const Work& work, int row) const { ending(work, row).finish(softmax, scores); }

  template <int N>
  DEVICE void store(const float (&out)[N], const float (&factor)[2], const Work& work, int row, int column = 0) const {
    ending(work, row).store(out, factor, column);
  }

  DEVICE void fill_idle_rows(int warp, int warps) const {
    warp += warps * blockIdx.x, warps *= gridDim.x;
    results.fill_idle_rows(layout, warp, warps);
    if (PAGED && results.report) pages.check(layout, warp, warps, results.report);
  }

 private:
  DEVICE Strip strip(const Work& work, int row, int column = 0) const {
    return {work.sequence, work.head, fold, row + thread_row(), column};
  }

  DEVICE Ending ending(const Work& work, int row) const {
    return {layout, results, shares, work.share, strip(work, row), min(work.sequence.band.rows, fold.into(work.row) + height)};
  }

  // Gives a tile, whose `row` is still a token, its share of the blocks. An empty share gets one that the band hides.
  template <int BLOCK>
  DEVICE void fit(Work& work, const Share& share) const {
    const Range seen = work.sequence.band.seen(work.row, height);
    const int start = run.into(work.sequence.kv_start + seen.start) * run.value - work.sequence.kv_start;
    const int blocks = ceil_div(seen.stop - start, BLOCK);
    const Range own = share.of(blocks);
    work.column = start + (own.start < own.stop ? own.start : blocks) * BLOCK;
    work.blocks = max(1, own.stop - own.start);
    work.row *= fold.value;
    work.share = share;
  }

  // As `Schedule::run`. A ticket is the number of a task.
  template <int BLOCK, int BLOCKS>
  DEVICE void hand_out_shares(Queue<Work, BLOCKS>& queue) const {
    const auto tiles = [&](int queries) { return schedule.heads * ceil_div(queries, height); };
    Tasks<true, decltype(tiles)> tasks(shares, layout, tiles);
    for (unsigned number = 0;; number++) {
      queue.await_request(number);
      Shares::Task task;
      do task = tasks.find(schedule.draw());
      while (task.number == Shares::NO_ROOM);
      if (task.number == Shares::NO_TASK) return schedule.close(queue, number, task.index);
      Work work = {layout.sequence(task.number), task.index % schedule.heads};
      work.row = (ceil_div(work.sequence.band.rows, height) - 1 - task.index / schedule.heads) * height;
      fit<BLOCK>(work, task.share);
      queue.put(number, work, 0, [](Work&) {});
    }
  }
};
