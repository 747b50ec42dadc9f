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

struct Shared : Halves<GATHERS> {
  Queue<Work> queue;
};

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
      if (latent || parity == 0) shared.fill<DIM>(use, find_rows<BLOCK>(k, walk.column()));
      else shared.fill<VALUE_DIM>(use, find_rows<BLOCK>(v, walk.column()));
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
    const auto weigh = [&](float (&s)[BLOCK / 2]) {
      const bool grew = call.weigh(s, softmax, work, reach, work.row, walk);
      walk.next();
      return grew;
    };
    shared.score(number, step, blocks, latent, softmax, weigh, [&] { call.finish(softmax, work, work.row); });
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
    shared.accumulate(out, group, step, blocks, latent);
    UNROLL for (int n = 0; n < PARTS; n++) call.store(out.parts[n], out.factor, work, work.row, out.column(group, n));
    shared.queue.release(number);
  }
}

extern "C" __global__ void __launch_bounds__(512, 1) forward_latent(const __grid_constant__ Serving call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.init(GATHERS ? 32 : 1, 1);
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
