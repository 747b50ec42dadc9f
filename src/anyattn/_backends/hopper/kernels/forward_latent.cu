// The forward pass over a latent cache, in which v is the first columns of k.
//
// A thread block takes 64 rows, and each block of 64 keys is loaded once for both products. As in halves.cuh, one
// warpgroup computes S = Q K' and its exponentials, and two add P V to their halves of O. In a fourth, warp 0 schedules,
// warps 1 and 2 fill every other slot, and warp 3 writes the rows that no tile covers.
//
// The plan knows only that v has the strides of k. If v lies elsewhere after all, K and V take a slot each.
#include "forward_serving.cuh"
#include "halves.cuh"

constexpr int BLOCK = 64;
constexpr int LEAD = 2;  // blocks before a tile's end at which the next is asked for

struct Shared {
  Tile<64, DIM> q;
  Ring<Slot, STAGES> slots;
  Weights weights;
  Gate<STAGES> gate;
  Gate<1> q_gate;
  Queue<Work> queue;
};

// A slot starts with any narrower tile.
template <int WIDTH>
DEVICE Tile<BLOCK, WIDTH>& start_of(Slot& slot) { return reinterpret_cast<Tile<BLOCK, WIDTH>&>(slot); }

// Run by one thread, or with PAGED by a warp, for the even or the odd uses.
DEVICE void load(const Serving& call, Shared& shared, int parity) {
  const bool latent = call.k.is_same(call.v), leads = parity == 0 && (!PAGED || lane() == 0);
  for (unsigned number = 0, step = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) return await_copies();
    if (leads) {
      const int bytes = sizeof(shared.q) / 64 * call.rows_loaded<64>();
      shared.q.load(call.queries(work), shared.q_gate.await_empty(number).expect(bytes), work.row);
    }
    const auto k = call.keys(call.k, work), v = call.keys(call.v, work);
    Walk<BLOCK> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, step++, walk.next()) {
      if (leads && left == min(LEAD, work.blocks - 1)) shared.queue.ask();
      const unsigned use = latent ? step : 2 * step + parity;
      if (use % 2 != parity) continue;
      if (latent || parity == 0) fill(start_of<DIM>(shared.slots[use]), shared.gate, use, k, walk.column());
      else fill(start_of<VALUE_DIM>(shared.slots[use]), shared.gate, use, v, walk.column());
    }
  }
}

DEVICE void score(const Serving& call, Shared& shared) {
  const bool latent = call.k.is_same(call.v);
  for (unsigned number = 0, step = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    const Reach reach = call.view(work, work.row);
    Walk<BLOCK> walk(call.schedule.lists, work);
    OnlineSoftmax softmax;
    shared.q_gate.await_full(number);
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, step++, walk.next()) {
      const unsigned use = latent ? step : 2 * step;
      float s[BLOCK / 2];
      await_tile<GATHERS>(shared.gate, use);
      start_product<ceil_div(DIM, 16)>(s, shared.q.by_columns(), shared.slots[use].by_columns(), false);
      await_products<0>(s);
      if (!latent && threadIdx.x % 128 < 2) shared.gate.release_own(use);  // in place of the two that read V
      if (left == 0) shared.q_gate.release(number);
      const bool grew = call.weigh(s, softmax, work, reach, work.row, walk) && left < blocks - 1;
      shared.weights.hand_over(step, s, softmax, grew, left == 0, [&] { call.finish(softmax, work, work.row); });
    }
    shared.queue.release(number);
  }
}

DEVICE void accumulate(const Serving& call, Shared& shared, int group) {
  const bool latent = call.k.is_same(call.v);
  for (unsigned number = 0, step = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    HalfOutput out;
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, step++) {
      const unsigned use = latent ? step : 2 * step + 1;
      await_tile<GATHERS>(shared.gate, use);
      out.add(shared.weights, step, left == 0, shared.slots, shared.gate, use, group);
    }
    UNROLL for (int n = 0; n < PARTS; n++) call.store(out.parts[n], out.factor, work, work.row, group * HALF + 128 * n);
    shared.queue.release(number);
  }
}

extern "C" __global__ void __launch_bounds__(512, 1) forward_latent(const __grid_constant__ Serving call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.gate.init(2, GATHERS ? 32 : 1);
    shared.q_gate.init(1);
    shared.weights.init();
    shared.queue.init(384 + (PAGED ? 64 : 2));
  }
  if (call.rows_loaded<64>() < 64) clear_shared<512>(shared.q);  // see forward.cu
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<56>();
    if (warp == 0) call.hand_out_tiles<64, BLOCK>(shared.queue);
    else if (warp == 3) call.fill_idle_rows(0, 1);
    else if (PAGED || elected()) load(call, shared, warp - 1);
  } else if (warp < 8) {
    shrink_registers<104>();
    score(call, shared);
  } else {
    grow_registers<176>();
    accumulate(call, shared, warp / 4 - 2);
  }
  end_together();
}
