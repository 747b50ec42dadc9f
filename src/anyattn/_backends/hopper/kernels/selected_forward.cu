// The forward pass of `masks.selected`: see selected.cuh.
//
// As in halves.cuh, one warpgroup computes S = Q K' and its exponentials, and two add P V to their halves of O.
// A fourth gathers. With few tiles, each list is cut into shares, which merge.cu joins.
#include "halves.cuh"
#include "results.cuh"
#include "selected.cuh"
#include "shares.cuh"

struct SelectedForward {
  Selection selection;
  Shares shares;  // each tile has `most`
  Results results;
  Scores scores;

  // Calls visit(task, share) for each of this thread block's. A task has only the keys of its share.
  template <class Visit>
  DEVICE void for_each_task(Visit visit) const {
    NO_UNROLL for (int number = blockIdx.x; number < selection.tasks() * shares.most; number += gridDim.x) {
      const Share share = {number % shares.most, shares.most};
      Task task = selection.task(number / shares.most);
      const Range own = share.of(task.blocks());
      task.keys += own.start * BLOCK;
      task.count = min(task.count, own.stop * BLOCK) - own.start * BLOCK;
      visit(task, share);
    }
  }
};

using Shared = Halves<true>;

// A task without keys gets one block that hides them all.
DEVICE int blocks_of(const Task& task) { return max(1, task.blocks()); }

DEVICE void load(const SelectedForward& call, Shared& shared) {
  const Selection& from = call.selection;
  unsigned number = 0, use = 0;
  call.for_each_task([&](const Task& task, const Share&) {
    OwnKeys next(task, 0);
    NO_UNROLL for (int block = 0; block < blocks_of(task); block++) {
      const OwnKeys own = next;
      next = {task, block + 1};
      shared.fill<DIM>(use++, from.find_keys(from.k, task, own));
      if (block == 0) from.load_heads(shared.q, shared.q_gate, number++, from.q, task);
      if (!from.is_latent()) shared.fill<VALUE_DIM>(use++, from.find_keys(from.v, task, own));
    }
  });
  await_copies();
}

DEVICE void finish(const SelectedForward& call, OnlineSoftmax& softmax, const Task& task, const Share& share) {
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = thread_row() + 8 * half;
    const bool has_sink = share.index == 0 && task.count >= 0 && row < task.heads;
    const float2 found = softmax.finish(half, call.scores, {}, has_sink ? call.results.sink(task.head + row) : nullptr);
    if (lane_in_quad() > 0 || row >= task.heads) continue;
    const Offset at = call.selection.token_major(task, row);
    if (share.count == 1) call.results.write(call.selection.head_major(task, row), found);
    else call.shares.statistics[at * share.count + share.index] = found;
    if (share.count > 1 && share.index == 0) call.shares.parts[at] = {int(at) * share.count, share.count};
  }
}

DEVICE void score(const SelectedForward& call, Shared& shared) {
  const bool latent = call.selection.is_latent();
  unsigned number = 0, step = 0;
  call.for_each_task([&](const Task& task, const Share& share) {
    OnlineSoftmax softmax;
    int block = 0;
    const auto weigh = [&](float (&s)[BLOCK / 2]) {
      UNROLL for (float& x : s) x = score_of(call.scores.given, {}, x);  // no score depends on its place
      task.hide(s, block++);
      return softmax.advance(s, call.scores);
    };
    shared.score(number++, step, blocks_of(task), latent, softmax, weigh, [&] { finish(call, softmax, task, share); });
  });
}

DEVICE void accumulate(const SelectedForward& call, Shared& shared, int group) {
  const bool latent = call.selection.is_latent();
  unsigned step = 0;
  call.for_each_task([&](const Task& task, const Share& share) {
    HalfOutput out;
    shared.accumulate(out, group, step, blocks_of(task), latent);
    UNROLL for (int n = 0; n < 2 * PARTS; n++) {
      const int half = n % 2, row = thread_row() + 8 * half, column = out.column(group, n / 2);
      const Offset at = (call.selection.token_major(task, row) * share.count + share.index) * VALUE_DIM + column;
      const int columns = row < task.heads ? VALUE_DIM - column : 0;
      if (share.count > 1) store_half(call.shares.outputs + at, columns, out.parts[n / 2], half, out.factor[half]);
      else store_half(call.results.out.data + at, columns, out.parts[n / 2], half, out.factor[half]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(512, 1) selected_forward(const __grid_constant__ SelectedForward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.init(128, 128);
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) {
    shrink_registers<56>();
    load(call, shared);
  } else if (group == 1) {
    shrink_registers<104>();
    score(call, shared);
  } else {
    grow_registers<176>();
    accumulate(call, shared, group - 2);
  }
  end_together();
}
