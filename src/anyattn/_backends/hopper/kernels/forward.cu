// The forward pass at head dims up to 256.
//
// A thread block takes 64 queries for each of its WARPGROUPS computing warpgroups, and streams BLOCK_KV keys at a time,
// from the last to the first. A warpgroup starts S = Q K' for one block of keys together with O += P V for the previous
// block, and computes the exponentials of S while P V runs. With HOLDS_Q it keeps Q in registers, which saves a third
// of the shared-memory reads of Q K'. With SKIPS it lets the blocks pass that its own queries do not see. With
// ONE_BLOCK no tile has a second block, so S and O need not fit the registers together.
//
// In one more warpgroup, warp 0 schedules, warp 1 loads, and warps 2 and 3 write the rows that no tile covers. Small
// pages need more copies than one warp can issue, so with PAGED warp 2 loads V. A float8 CACHE is widened by a
// warpgroup of its own, or else by warps 2 and 3.
#include "forward.cuh"
#include "widening.cuh"

constexpr int BLOCK_Q = 64 * WARPGROUPS;
constexpr int LEAD = MASKED ? 4 : 2;  // blocks before a tile's end at which the next is asked for. A list takes longer
constexpr bool WIDENS_APART = CACHE && WIDENERS == 64;
constexpr int THREADS = 128 * (WARPGROUPS + 1 + WIDENS_APART);
constexpr int LOADERS = PAGED && (WIDENS_APART || !CACHE) ? 2 : 1;  // warps
constexpr bool READS_GATHERED = GATHERS && !CACHE;  // the products do
static_assert(!SKIPS || !(MASKED || SERVING));

struct Shared {
  Ring<Tile<BLOCK_Q, DIM>, Q_STAGES> q;
  Ring<Tile<BLOCK_KV, DIM>, STAGES> k;
  Ring<Tile<BLOCK_KV, VALUE_DIM>, STAGES> v;
#if CACHE
  Ring<Tile<BLOCK_KV, DIM / 2>, STAGES> stored_k;
  Ring<Tile<BLOCK_KV, VALUE_DIM / 2>, STAGES> stored_v;
#endif
  Gate<Q_STAGES> q_gate;
  Gate<STAGES> k_gate, v_gate, stored_gates[2];
  Queue<Work> queue;

  // Loads a block of K, or of V.
  template <bool KEYS, class From>
  DEVICE void load(unsigned use, const From& from, int column) {
#if CACHE
    if (KEYS) fill(stored_k[use], stored_gates[0], use, from, column);
    else fill(stored_v[use], stored_gates[1], use, from, column);
#else
    if (KEYS) fill(k[use], k_gate, use, from, column);
    else fill(v[use], v_gate, use, from, column);
#endif
  }

  // Widens all the blocks of K, or of V.
  DEVICE void widen(bool keys) {
#if CACHE
    if (keys) widen_blocks(k, k_gate, stored_k, stored_gates[0], queue);
    else widen_blocks(v, v_gate, stored_v, stored_gates[1], queue);
#endif
  }
};

// Run by one thread, or with PAGED by a warp.
template <bool KEYS, bool VALUES>
DEVICE void load(const Forward& call, Shared& shared) {
  const bool leads = KEYS && (!PAGED || lane() == 0);
  call.q.prefetch_map();
  call.k.prefetch_map();
  call.v.prefetch_map();
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) break;
    const auto k = call.keys(call.k, work), v = call.keys(call.v, work);
    Walk<BLOCK_KV> walk(call.schedule.lists, work);
    if (leads && work.blocks <= LEAD) shared.queue.ask();
    if (KEYS) shared.load<true>(use, k, walk.column());
    if (leads) {
      const int bytes = sizeof(shared.q[0]) / BLOCK_Q * call.rows_loaded<BLOCK_Q>();
      shared.q[number].load(call.queries(work), shared.q_gate.await_empty(number).expect(bytes), work.row);
    }
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, use++) {
      const int column = walk.column();
      walk.next();
      if (KEYS && left > 0) shared.load<true>(use + 1, k, walk.column());
      if (leads && left == LEAD) shared.queue.ask();
      if (VALUES) shared.load<false>(use, v, column);
    }
  }
  if (GATHERS) await_copies();
}

// Which of a tile's blocks the 64 queries from this row on see. There is at least one, even past the last query.
DEVICE Range blocks_seen(const Work& work, int row) {
  const Range seen = row < work.sequence.band.rows ? work.sequence.band.seen(row, 64) : Range{0, 0};
  const int first = clamp((seen.start - work.column) / BLOCK_KV, 0, work.blocks - 1);
  return {uniform(first), uniform(clamp(ceil_div(seen.stop - work.column, BLOCK_KV), first + 1, work.blocks))};
}

DEVICE void compute(const Forward& call, Shared& shared, int group) {
  const Turns<WARPGROUPS, (WARPGROUPS > 2 && !SKIPS)> turns(group);  // two warpgroups alternate without help
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int streamed = uniform(work.blocks);
    if (streamed == 0) return;
    const int row = work.row + 64 * group;
    const Range own = SKIPS ? blocks_seen(work, row) : Range{0, streamed};
    const int blocks = ONE_BLOCK ? 1 : own.stop - own.start;
    const auto view = call.view(work, row);
    Walk<BLOCK_KV> walk(call.schedule.lists, work.column, own.stop, work.list);

    float out[round_up(VALUE_DIM, 16) / 2], s[BLOCK_KV / 2];
    Pair q[4 * ceil_div(DIM, 16)], p[BLOCK_KV / 4];
    OnlineSoftmax softmax;
    const auto start_scores = [&](unsigned use) {
      const auto keys = shared.k[use].by_columns();
      if (HOLDS_Q) start_product(s, q, keys, false);
      else start_product<ceil_div(DIM, 16)>(s, shared.q[number].by_columns(64 * group), keys, false);
    };
    const auto weigh_scores = [&](unsigned use, bool is_last) {
      shared.k_gate.release(use);
      if (is_last && !HOLDS_Q) shared.q_gate.release(number);
      return call.weigh(s, softmax, work, view, row, walk);
    };

    const auto skip = [&](int count) {
      NO_UNROLL for (; count > 0; count--, use++) {
        shared.k_gate.await_full(use);
        shared.v_gate.await_full(use);
        sync_warpgroup();
        shared.k_gate.release(use);
        shared.v_gate.release(use);
      }
    };

    // The first block of keys: only its scores
    skip(streamed - own.stop);
    shared.q_gate.await_full(number);
    if (HOLDS_Q) {
      shared.q[number].read(q, 64 * group);
      shared.q_gate.release_own(number);
    }
    await_tile<READS_GATHERED>(shared.k_gate, use);
    start_scores(use);
    clear(out);
    await_products<0>(s);
    weigh_scores(use, blocks == 1);
    pack(p, s);

    // Each later block: its scores, overlapped with P V of the one before
    NO_UNROLL for (int left = blocks - 1; left > 0; left--, use++) {
      walk.next();
      await_tile<READS_GATHERED>(shared.k_gate, use + 1);
      turns.take();
      start_scores(use + 1);
      await_tile<READS_GATHERED>(shared.v_gate, use);
      start_product(out, p, shared.v[use].by_rows(), true);
      turns.pass();
      await_products<1>(s);
      const bool grew = weigh_scores(use + 1, left == 1);
      pin(s);
      await_products<0>(out);
      shared.v_gate.release(use);
      pack(p, s);
      if (grew) scale_rows(out, softmax.factor);
      pin(out);
    }

    // The last P V, then the statistics and the output
    await_tile<READS_GATHERED>(shared.v_gate, use);
    start_product(out, p, shared.v[use].by_rows(), true);
    const Work done = work;
    shared.queue.release(number);
    call.finish(softmax, done, row);
    await_products<0>(out);
    shared.v_gate.release(use++);
    call.store(out, softmax.factor, done, row);
    skip(own.start);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) forward(const __grid_constant__ Forward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gate.init(HOLDS_Q ? 128 * WARPGROUPS : WARPGROUPS);
    shared.k_gate.init(WARPGROUPS, CACHE ? WIDENERS : GATHERS ? 32 : 1);
    shared.v_gate.init(WARPGROUPS, CACHE ? WIDENERS : GATHERS ? 32 : 1);
    for (auto& gate : shared.stored_gates) gate.init(WIDENERS, GATHERS ? 32 : 1);
    shared.queue.init(128 * WARPGROUPS + (PAGED ? 32 * LOADERS : 1) + (CACHE ? 2 * WIDENERS : 0));
  }
  // Rows that are never loaded have no results, but they still vote on when the others are rescaled.
  if (call.rows_loaded<BLOCK_Q>() < BLOCK_Q) clear_shared<THREADS>(shared.q);
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<WARPGROUPS >= 3 ? 32 : CACHE || GATHERS ? 56 : 40>();
    if (warp == 0) call.hand_out_tiles<BLOCK_Q, BLOCK_KV>(shared.queue);
    else if (warp >= LOADERS + 1) call.fill_idle_rows(warp - LOADERS - 1, 3 - LOADERS);
    else if (LOADERS == 2 && warp == 2) load<false, true>(call, shared);
    else if (PAGED || elected()) load<true, LOADERS == 1>(call, shared);
    if (!WIDENS_APART && warp >= 2) shared.widen(warp == 2);
  } else if (WIDENS_APART && warp >= 4 * WARPGROUPS + 4) {
    shrink_registers<40>();
    shared.widen(warp % 4 < 2);
  } else {
    grow_registers<WARPGROUPS == 4 ? 112 : WARPGROUPS == 3 ? 160 : WIDENS_APART ? 208 : CACHE || GATHERS ? 224 : 232>();
    compute(call, shared, warp / 4 - 1);
  }
}
