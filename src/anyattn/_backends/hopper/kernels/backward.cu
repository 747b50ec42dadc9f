// The backward pass at head dims up to 128.
//
// A block owns 128 keys, 64 for each of two warpgroups, and keeps their dK and dV in registers. It streams BLOCK_Q
// queries at a time, from the last to the first, for each query head of the tile. Everything is transposed, so that P'
// and dS' are left operands in registers:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    dQ' = K' dS'
//
// dQ' sums over both warpgroups' keys, so dS' also goes through shared memory. The five products are issued so that
// one is always running under the arithmetic on another. Two adding warps send the shares of dQ' to global memory.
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
  BlockTile<BLOCK_KV, BLOCK_Q> ds;
  float4 shares[2][SHARE / 8][128];
  Ring<QueryTerms<BLOCK_Q>, STAGES> terms;  // they come and go with q
  Gate<STAGES> q_gate, d_out_gate;
  Gate<1> k_gate, v_gate, ds_gate, share_gates[2];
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
          shared.q[use].load(call.q, full.expect(sizeof(shared.q[use])), queries, column);
          fill(shared.d_out[use], shared.d_out_gate, use, call.d_out, queries, column);
          if (use == first_use) {  // in the order in which the tile before lets go of them
            const Tokens keys = work.sequence.keys(work.head / call.parts);
            fill(shared.v, shared.v_gate, number, call.v, keys, work.row);
            fill(shared.k, shared.k_gate, number, call.k, keys, work.row);
          }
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
    const Work& work = shared.queue.get(number);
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
    Pair ds[BLOCK_Q / 4];
    const auto start_scores = [&](unsigned use) {
      shared.q_gate.await_full(use);
      start_product<ceil_div(DIM, 16)>(s, shared.k.by_columns(64 * group), shared.q[use].by_columns(), false);
    };
    // From the running S' to dS', in registers and in shared memory.
    const auto differentiate = [&](bool is_last) {
      float dp[BLOCK_Q / 2];
      Pair p[BLOCK_Q / 4], weights[BLOCK_Q / 4];
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      shared.d_out_gate.await_full(use);
      start_product<ceil_div(VALUE_DIM, 16)>(dp, shared.v.by_columns(64 * group), shared.d_out[use].by_columns(), false);
      const bool huge = terms.any_huge();
      await_products<1>(s);
      call.scores.cap(s);
      hide<true>(s, band, row, column);
      const auto query = [](int i) { return thread_column() + column_of(i); };
      if (huge) rebuild(p, weights, s, [&](int i) { return terms.exact_exponent(s[i], query(i), call.scores); });
      else rebuild(p, weights, s, [&](int i) { return terms.exponent(s[i], query(i), call.scores); });

      start_product(dv, p, shared.d_out[use].by_rows(), true);
      await_products<1>(dp);
      if (is_last) shared.v_gate.release(number);
      UNROLL for (int i = 0; i < BLOCK_Q / 4; i++)
        ds[i] = score_gradients(SOFTCAP ? weights[i] : p[i], dp[2 * i] - terms.delta[query(2 * i)],
                                dp[2 * i + 1] - terms.delta[query(2 * i + 1)]);
      Barrier& full = shared.ds_gate.await_empty(use);
      shared.ds.write(ds, 64 * group);
      full.arrive_as_warp();
      await_products<0>(dv);
      pin(p);
      shared.d_out_gate.release(use);
      if (--heads_left == 0) heads_left = call.heads, column -= BLOCK_Q;
    };
    // Leaves dQ' running.
    const auto spread = [&] {
      start_product(dk, ds, shared.q[use].by_rows(), true);
      shared.ds_gate.await_full(use);
      start_product<BLOCK_KV / 16>(dq, shared.k.by_rows(share_panel(group)), shared.ds.by_rows(share_start(group)), false);
      await_products<1>(dk);
      shared.q_gate.release(use);
    };
    const auto hand_over = [&] {
      shared.ds_gate.release(use);
      Barrier& full = shared.share_gates[group].await_empty(use);
      UNROLL for (int i = 0; i < SHARE / 8; i++)
        shared.shares[group][i][threadIdx.x % 128] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
      publish_shared();
      full.arrive_as_warp();
      use++;
    };

    int left = blocks * call.heads - 1;
    clear(dk), clear(dv);
    shared.v_gate.await_full(number);
    shared.k_gate.await_full(number);
    start_scores(use);
    differentiate(left == 0);
    NO_UNROLL while (left-- > 0) {
      spread();
      start_scores(use + 1);
      await_products<1>(dq);
      hand_over();
      differentiate(left == 0);
    }
    spread();
    await_products<0>(dq);
    shared.k_gate.release(number);
    hand_over();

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
    shrink_registers<BLOCK_Q == 80 ? 24 : 40>();
    if (warp == 0) call.schedule.run<true, BLOCK_KV, BLOCK_Q>(call.layout, shared.queue);
    else if (warp == 1) load(call, shared);
    else if (elected()) add_shares(call, shared, warp - 2), await_global_writes();
  } else {
    grow_registers<BLOCK_Q == 80 ? 240 : 232>();
    compute(call, shared, warp / 4 - 1);
  }
}
