// The backward pass at head dims up to 128.
//
// A block owns 128 keys, 64 for each of two warpgroups, and keeps their dK and dV in registers. It streams BLOCK_Q
// queries at a time, from the last to the first, for each query head of the tile. Everything is transposed, so that P'
// and dS' are left operands in registers:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    dQ' = K' dS'
//
// dQ' sums over both warpgroups' keys, so dS' also goes through shared memory. It is taken one block late, which lets
// the warpgroups drift apart: one's arithmetic then runs under the other's products. Two adding warps send the shares of
// dQ' to global memory.
#include "centres.cuh"
#include "mask.cuh"
#include "query_sums.cuh"
#include "rebuild.cuh"
#include "schedule.cuh"
#include "store.cuh"

constexpr int BLOCK_KV = 128;
// The warpgroups split dQ' by the head dim if it has two panels, else by the queries.
constexpr int SHARE = QuerySums::PANELS == 2 ? BLOCK_Q : BLOCK_Q / 2;
DEVICE int share_panel(int group) { return SHARE == BLOCK_Q ? group : 0; }
DEVICE int share_start(int group) { return SHARE == BLOCK_Q ? 0 : group * SHARE; }

struct Backward {
  Source q, k, v, d_out;
  Layout layout;
  Scores scores;
  Schedule schedule;
  Statistics statistics;
  Centres centres;
  QuerySums sums;
  Target<DIM> dk;
  Target<VALUE_DIM> dv;
  float *dk_parts, *dv_parts;  // [batch, tokens, kv heads, parts, dim], if there is more than one part
  int parts, heads;            // a group is split into parts of this many query heads. A tile's head is a part
};

struct Shared {
  Tile<BLOCK_KV, DIM> k;
  Tile<BLOCK_KV, VALUE_DIM> v;
  Ring<Tile<BLOCK_Q, DIM>, STAGES> q;
  Ring<Tile<BLOCK_Q, VALUE_DIM>, STAGES> d_out;
  Tile<BLOCK_KV, 64> centred[2];  // each warpgroup's panel of K, for dQ'
  Ring<BlockTile<BLOCK_KV, BLOCK_Q>, 2> ds;
  float4 shares[2][SHARE / 8][128];
  Ring<QueryTerms<BLOCK_Q>, STAGES> terms;  // they come and go with q
  Gate<STAGES> q_gate, d_out_gate;
  Gate<2> ds_gate;
  Gate<1> k_gate, v_gate, share_gates[2];
  Queue<Work> queue;
};

DEVICE void load(const Backward& call, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    if (work.blocks == 0) return;
    const unsigned first_use = use;
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--) {
      NO_UNROLL for (int head = 0; head < call.heads; head++, use++) {
        const Tokens queries = work.sequence.queries(work.head * call.heads + head);
        const int column = work.column + left * BLOCK_Q;
        Barrier& full = shared.q_gate.await_empty(use);
        shared.terms[use].load(call.statistics, call.layout.q, full, queries, column);
        if (elected()) {
          const bool is_first = use == first_use;
          const Tokens keys = work.sequence.keys(is_first ? work.head / call.parts : 0);
          shared.q[use].load(call.q[queries], full.expect(sizeof(shared.q[use])), column);
          if (is_first) fill(shared.k, shared.k_gate, number, call.k[keys], work.row);
          fill(shared.d_out[use], shared.d_out_gate, use, call.d_out[queries], column);
          if (is_first) fill(shared.v, shared.v_gate, number, call.v[keys], work.row);
          if (left == 0 && head == call.heads - 1) shared.queue.ask();
        }
        __syncwarp();
      }
    }
    shared.queue.release(number);
  }
}

// Run by one lane. In deterministic mode the shares of a block of queries are added in the order of their keys, which
// is also the order of their tickets: no block waits for work that has not been drawn.
DEVICE void add_shares(const Backward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.get(number);
    if (work.blocks == 0) return;
    const int first_slot = call.layout.first_slot(work.sequence.number, QuerySums::SLOT);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--) {
      const int column = work.column + left * BLOCK_Q, start = column + share_start(group);
      const int slot = first_slot + start / QuerySums::SLOT;
      const int slots = ceil_div(min(SHARE, work.sequence.band.rows - start), QuerySums::SLOT);
      NO_UNROLL for (int head = work.head * call.heads; head < (work.head + 1) * call.heads; head++, use++) {
        const bool in_order = call.sums.turns && slots > 0;
        if (in_order) {
          const int earlier = work.row / BLOCK_KV - work.sequence.band.seen(column, BLOCK_Q).start / BLOCK_KV;
          await_count(call.sums.turn(call.layout, head, group, slot), earlier);
        }
        shared.share_gates[group].await_full(use);
        publish_shared();
        if (slots > 0)
          add_to_global(call.sums.at(call.layout, head, share_panel(group), slot), shared.shares[group], slots * 2048);
        shared.share_gates[group].empty[0].arrive();
        if (in_order) await_global_writes(), count(call.sums.turn(call.layout, head, group, slot));
      }
    }
    shared.queue.empty[number % Queue<Work>::SLOTS].arrive();
  }
}

template <int WIDTH, int N>
DEVICE void store(const Backward& call, const Target<WIDTH>& target, float* parts, const float (&d)[N], float factor,
                  const Tokens& keys, int row) {
  if (call.parts == 1) return target.store(d, {factor, factor}, call.layout.kv, keys, row);
  Side side = call.layout.kv;
  side.heads *= call.parts;
  UNROLL for (int half = 0; half < 2; half++) {
    const int own_row = row + thread_row() + 8 * half;
    float* to = parts + side.token_major(keys.batch, keys.start + own_row, keys.head) * WIDTH + thread_column();
    UNROLL for (int i = 2 * half; i < WIDTH / 2; i += 4)
      if (own_row < keys.length) *reinterpret_cast<float2*>(to + column_of(i)) = {d[i] * factor, d[i + 1] * factor};
  }
}

// A thread takes 16 bytes of every sixteenth row, which the swizzle leaves in the same columns.
DEVICE void centre_keys(const Backward& call, Shared& shared, const Work& work, unsigned number, int group) {
  const int thread = threadIdx.x % 128, run = 8 * share_panel(group) + (thread ^ thread / 8) % 8;
  const Pair* centre = call.centres.of(call.layout, work.sequence.number, work.head / call.parts);
  const uint4 c = call.centres.data ? reinterpret_cast<const uint4*>(centre)[run] : uint4{};
  const uint4* from = reinterpret_cast<const uint4*>(shared.k.panels[share_panel(group)]) + thread;
  uint4* to = reinterpret_cast<uint4*>(shared.centred + group) + thread;
  shared.k_gate.await_full(number);
  UNROLL for (int i = 0; i < BLOCK_KV * 8; i += 128) {
    const uint4 k = from[i];
    to[i] = {subtract(k.x, c.x), subtract(k.y, c.y), subtract(k.z, c.z), subtract(k.w, c.w)};
  }
}

DEVICE void compute(const Backward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    const Band own = work.sequence.band.transposed();
    const Band band = {uniform(own.rows), uniform(own.columns), uniform(own.low), uniform(own.high)};
    const int row = uniform(work.row) + 64 * group;
    int column = uniform(work.column) + (blocks - 1) * BLOCK_Q, heads_left = call.heads;

    float dk[round_up(DIM, 16) / 2], dv[round_up(VALUE_DIM, 16) / 2], s[BLOCK_Q / 2], dq[SHARE / 2];
    Pair p[BLOCK_Q / 4], ds[BLOCK_Q / 4];
    const auto start_scores = [&] {
      shared.q_gate.await_full(use);
      forget(s);
      start_product<ceil_div(DIM, 16)>(s, shared.k.by_columns(64 * group), shared.q[use].by_columns(), false);
    };
    // From the running S' to dS'. Leaves dV and dK running.
    const auto differentiate = [&](bool is_last) {
      float dp[BLOCK_Q / 2], offsets[BLOCK_Q / 4];
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      const auto query = [](int i) { return thread_column() + column_of(i); };
      shared.d_out_gate.await_full(use);
      start_product<ceil_div(VALUE_DIM, 16)>(dp, shared.v.by_columns(64 * group), shared.d_out[use].by_columns(), false);
      UNROLL for (int i = 0; i < BLOCK_Q / 4; i++) offsets[i] = terms.offset[query(i / 2 * 4 + i % 2)];
      const bool huge = terms.any_huge();
      await_products<1>(s);
      if (is_last) shared.k_gate.release(number);
      call.scores.cap(s);
      hide<true>(s, band, row, column);
      if (huge) rebuild(p, s, [&](int i) { return terms.exact_exponent(s[i], query(i), call.scores); });
      else rebuild(p, s, [&](int i) { return fmaf(s[i], call.scores.scale_log2, -offsets[i / 4 * 2 + i % 2]); });

      start_product(dv, p, shared.d_out[use].by_rows(), true);
      await_products<1>(dp);
      if (is_last) shared.v_gate.release(number);
      UNROLL for (int i = 0; i < BLOCK_Q / 2; i++) dp[i] = score_gradient(s[i], dp[i], terms.delta[query(i)]);
      pack(ds, dp);
      start_product(dk, ds, shared.q[use].by_rows(), true);
      if (--heads_left == 0) heads_left = call.heads, column -= BLOCK_Q;
    };
    const auto share_gradients = [&] {
      Barrier& full = shared.ds_gate.await_empty(use);
      shared.ds[use].write(ds, 64 * group);
      full.arrive_as_warp();
    };
    const auto release_queries = [&] {
      pin(p), pin(ds);
      shared.d_out_gate.release(use), shared.q_gate.release(use);
    };
    const auto start_dq = [&](unsigned use) {
      shared.ds_gate.await_full(use);
      forget(dq);
      start_product<BLOCK_KV / 16>(dq, shared.centred[group].by_rows(), shared.ds[use].by_rows(share_start(group)), false);
    };
    const auto hand_over = [&](unsigned use) {
      Barrier& full = shared.share_gates[group].await_empty(use);
      UNROLL for (int i = 0; i < SHARE / 8; i++)
        shared.shares[group][i][threadIdx.x % 128] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
      full.arrive_as_warp();
    };

    const unsigned first_use = use, last_use = use + blocks * call.heads - 1;
    centre_keys(call, shared, work, number, group);
    start_scores();
    clear(dk), clear(dv);
    shared.v_gate.await_full(number);
    differentiate(use == last_use);
    share_gradients();
    await_products<0>(dv, dk);
    release_queries();
    clear(dq);
    NO_UNROLL while (use++ != last_use) {
      start_scores();
      if (use - first_use > 1) hand_over(use - 2);
      differentiate(use == last_use);
      start_dq(use - 1);
      share_gradients();
      await_products<1>(dv, dk);
      release_queries();
      await_products<0>(dq);
      shared.ds_gate.release(use - 1);
    }
    if (last_use != first_use) hand_over(last_use - 1);
    start_dq(last_use);
    await_products<0>(dq);
    shared.ds_gate.release(last_use);
    hand_over(last_use);

    const Tokens keys = work.sequence.keys(work.head);
    shared.queue.release(number);
    store(call, call.dv, call.dv_parts, dv, 1 / P_SCALE, keys, row);
    store(call, call.dk, call.dk_parts, dk, call.scores.slope(), keys, row);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gate.init(2, 1 + 32), shared.d_out_gate.init(2), shared.k_gate.init(2), shared.v_gate.init(2);
    shared.ds_gate.init(2, 8), shared.share_gates[0].init(1, 4), shared.share_gates[1].init(1, 4);
    shared.queue.init(8 + 3);
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) call.schedule.run<true, BLOCK_KV, BLOCK_Q>(call.layout, shared.queue);
    else if (warp == 1) load(call, shared);
    else if (elected()) add_shares(call, shared, warp - 2), await_global_writes();
  } else {
    grow_registers<232>();
    compute(call, shared, warp / 4 - 1);
  }
}
