// The backward pass at head dims up to 128. X' is the transpose of X.
//
// A thread block takes 128 keys, 64 for each of two warpgroups, and keeps their dK and dV in registers. It streams
// BLOCK_Q queries at a time, from the last to the first, for each query head of the tile. Everything is transposed, so
// that P' and dS' are left operands in registers:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    dQ' = K' dS'
//
// dQ' sums over the keys of both warpgroups, so dS' also goes through shared memory. dQ' is computed one iteration
// late, so that the warpgroups need not run in step: one's arithmetic can then overlap the other's matrix products.
// What these keys add to dQ' is called a share.
//
// Warp 0 schedules, warp 1 loads, warps 2 and 3 add the shares to global memory, and the other two warpgroups compute.
//
// A 64 x 64 product with both operands in shared memory uses all of its bandwidth, and other loads and stores wait
// until the product ends. So the per-query terms are read before S' starts, dS' is written while dV runs, and a share
// is written while dK runs.
#include "centres.cuh"
#include "mask.cuh"
#include "query_sums.cuh"
#include "schedule.cuh"
#include "store.cuh"
#include "terms.cuh"

constexpr int BLOCK_KV = 128;
constexpr bool AT_ONCE = DROPOUT || GRADIENTS > 0 || LONG_SCORE;  // see rebuild.cuh
// The warpgroups split dQ' by the head dim if it has two panels, else by the queries.
constexpr int SHARE = QuerySums::PANELS == 2 ? BLOCK_Q : BLOCK_Q / 2;
DEVICE int share_panel(int group) { return SHARE == BLOCK_Q ? group : 0; }
DEVICE int share_start(int group) { return SHARE == BLOCK_Q ? 0 : group * SHARE; }

struct Backward {
  Source q, k, v, d_out;
  Layout layout;
  Schedule schedule;
  Statistics statistics;
  Centres centres;
  QuerySums sums;
  KeyGradients to;  // Work::head counts its parts
  Scores scores;
};

struct Shared {
  Tile<BLOCK_KV, DIM> k;
  Tile<BLOCK_KV, VALUE_DIM> v;
  Ring<Tile<BLOCK_Q, DIM>, STAGES> q;
  Ring<Tile<BLOCK_Q, VALUE_DIM>, STAGES> d_out;
  Tile<BLOCK_KV, 64> centred[2];  // each warpgroup's panel of K, for dQ'
  Ring<BlockTile<BLOCK_KV, BLOCK_Q>, 2> ds;
  float4 shares[2][SHARE / 8][128];
  Ring<QueryTerms<BLOCK_Q>, STAGES> terms;  // guarded by d_out_gate
  uint4 centre[Centres::PAIRS / 4];         // guarded by k_gate
  Gate<STAGES> q_gate, d_out_gate;
  Gate<2> ds_gate;
  Gate<1> k_gate, v_gate, share_gates[2];
  Queue<Work> queue;
};

DEVICE void load_keys(const Backward& call, Shared& shared, const Work& work, unsigned number) {
  const Tokens keys = work.sequence.keys(work.head / call.to.parts);
  Barrier& full = shared.k_gate.await_empty(number).expect(sizeof(shared.k) + (call.centres.data ? sizeof(shared.centre) : 0));
  shared.k.load(call.k[keys], full, work.row);
  if (call.centres.data) load_bytes(shared.centre, call.centres.of(call.layout, work.sequence.number, keys.head), full);
  fill(shared.v, shared.v_gate, number, call.v[keys], work.row);
}

DEVICE void load(const Backward& call, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    if (work.blocks == 0) return;
    const unsigned first_use = use;
    Walk<BLOCK_Q> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, walk.next()) {
      NO_UNROLL for (int head = 0; head < call.to.heads; head++, use++) {
        const Tokens queries = work.sequence.queries(work.head * call.to.heads + head);
        const int column = walk.column();
        Barrier& full = shared.d_out_gate.await_empty(use);
        if (elected()) shared.d_out[use].load(call.d_out[queries], full.expect(sizeof(shared.d_out[use])), column);
        load_terms(shared.terms[use], call.statistics, call.layout.q, full, queries, column);
        if (elected()) {
          fill(shared.q[use], shared.q_gate, use, call.q[queries], column);
          if (use == first_use) load_keys(call, shared, work, number);
          if (left == (MASKED ? min(2, work.blocks - 1) : 0) && head == call.to.heads - 1) shared.queue.ask();
        }
        __syncwarp();
      }
    }
    shared.queue.release(number);
  }
}

// Adds one warpgroup's shares to dQ in global memory. Run by one lane. A share waits only for those of earlier keys,
// whose tiles some block has already taken, so it cannot deadlock. Under a mask the sums start as zeros, since some get
// no share at all.
DEVICE void add_shares(const Backward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) return;
    const int first_slot = call.layout.first_slot(work.sequence.number, QuerySums::SLOT);
    Walk<BLOCK_Q> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, walk.next()) {
      const int column = walk.column(), start = column + share_start(group);
      const int earlier = MASKED ? walk.turn() : work.row / BLOCK_KV - work.sequence.band.seen(column, BLOCK_Q).start / BLOCK_KV;
      const int slot = first_slot + start / QuerySums::SLOT;
      const int slots = MASKED && earlier < 0 ? 0 : ceil_div(min(SHARE, work.sequence.band.rows - start), QuerySums::SLOT);
      const bool stores = !MASKED && earlier == 0;
      NO_UNROLL for (int head = work.head * call.to.heads; head < (work.head + 1) * call.to.heads; head++, use++) {
        unsigned* turn = call.sums.turn(call.layout, head, group, slot);
        if (slots > 0 && earlier > 0) await_count(turn, call.sums.in_order ? earlier : 1);
        shared.share_gates[group].await_full(use);
        publish_shared();
        float4* sums = call.sums.at(call.layout, head, share_panel(group), slot);
        if (slots > 0) send_to_global(sums, shared.shares[group], slots * 2048, !stores);
        shared.share_gates[group].empty[0].arrive();
        if (slots > 0 && (stores || call.sums.in_order)) {
          await_global_writes();
          count(turn);
        }
      }
    }
  }
}

// Writes K - centre to shared memory. A thread takes 16 bytes of every sixteenth row: the swizzle puts those in the
// same columns, so it needs only 16 bytes of the centre.
DEVICE void centre_keys(const Backward& call, Shared& shared, int group) {
  const int thread = threadIdx.x % 128, run = 8 * share_panel(group) + (thread ^ thread / 8) % 8;
  const uint4 c = call.centres.data ? shared.centre[run] : uint4{};
  const uint4* from = reinterpret_cast<const uint4*>(shared.k.panels[share_panel(group)]) + thread;
  uint4* to = reinterpret_cast<uint4*>(shared.centred + group) + thread;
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
    Walk<BLOCK_Q> walk(call.schedule.lists, uniform(work.column), blocks, work.list);
    int heads_left = call.to.heads;

    float dk[round_up(DIM, 16) / 2], dv[round_up(VALUE_DIM, 16) / 2];
    float dp[BLOCK_Q / 2], offsets[BLOCK_Q / 4], dq[SHARE / 2];
    Pair p[BLOCK_Q / 4], ds[BLOCK_Q / 4];
    bool exact;
    const auto query = [](int i) { return thread_column() + column_of(i); };
    // Reads the per-query terms. dP' starts from -delta, so the product gives dP' - delta.
    const auto read_terms = [&](unsigned use) {
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      shared.d_out_gate.await_full(use);
      if (AT_ONCE) return;
      exact = !CURVED && terms.any_huge();
      UNROLL for (int i = 0; i < BLOCK_Q / 4; i++) offsets[i] = terms.offset[query(i / 2 * 4 + i % 2)];
      UNROLL for (int i = 0; i < BLOCK_Q / 2; i++) dp[i] = -terms.delta[query(i)];
      pin(dp);
    };
    // Computes P' and dS'. It returns with the dV product still running, and dS' in registers and in shared memory.
    const auto differentiate = [&](bool frees_k, bool frees_v) {
      // Start S' and dP'
      float s[BLOCK_Q / 2];
      if (AT_ONCE) forget(dp);
      shared.q_gate.await_full(use);
      start_product<ceil_div(DIM, 16)>(s, shared.k.by_columns(64 * group), shared.q[use].by_columns(), false);
      start_product<ceil_div(VALUE_DIM, 16)>(dp, shared.v.by_columns(64 * group), shared.d_out[use].by_columns(), !AT_ONCE);
      shared.ds_gate.await_empty(use);

      // P', while dP' runs
      await_products<1>(s);
      if (frees_k) shared.k_gate.release_own(number);
      const Place<true> at = {work.sequence, (work.head + 1) * call.to.heads - heads_left, row, walk.column()};
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      const auto exponent = [&](float score, int i) { return terms.exact_exponent(score, query(i), call.scores); };
      const auto mask = [&] {
        const bool on_edge = hide<true>(s, band, row, walk.column());
        call.scores.mask(s, at, walk.is_whole());
        return on_edge || (MASKED && !walk.is_whole());
      };
      if (AT_ONCE) {
        mask();
        await_products<0>(dp);
        differentiate_at_once(s, dp, call.scores, at, terms, query);
        pack(p, s);
        pack(ds, dp);
      } else if (CURVED) {
        rebuild_curved(p, s, call.scores, at, exponent, mask);
      } else {
        call.scores.change(s, at);
        mask();
        if (exact) rebuild(p, s, [&](int i) { return exponent(s[i], i); });
        else rebuild(p, s, [&](int i) { return fmaf(s[i], call.scores.unit_log2, -offsets[i / 4 * 2 + i % 2]); });
      }

      // dS', while dV runs
      start_product(dv, p, shared.d_out[use].by_rows(), true);
      if (!AT_ONCE) await_products<1>(dp);
      if (frees_v) shared.v_gate.release(number);
      if (!AT_ONCE) {
        UNROLL for (int i = 0; i < BLOCK_Q / 2; i++) s[i] = score_gradient(s[i], dp[i]);
        pack(ds, s);
      }
      shared.ds[use].write(ds, 64 * group);
      if (--heads_left == 0) {
        heads_left = call.to.heads;
        walk.next();
      }
    };
    const auto start_dk = [&] { start_product(dk, ds, shared.q[use].by_rows(), true); };
    const auto publish_ds = [&] {
      publish_shared();
      shared.ds_gate.full[use % 2].arrive_as_warp();
    };
    const auto start_dq = [&](unsigned use) {
      shared.ds_gate.await_full(use);
      forget(dq);
      start_product<BLOCK_KV / 16>(dq, shared.centred[group].by_rows(), shared.ds[use].by_rows(share_start(group)), false);
    };
    // Passes a share of dQ' to the warp that adds it to global memory.
    const auto hand_over = [&](unsigned use) {
      shared.ds_gate.release(use);
      UNROLL for (int i = 0; i < SHARE / 8; i++)
        shared.shares[group][i][threadIdx.x % 128] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
      shared.share_gates[group].full[0].arrive_as_warp();
    };

    // The first block of queries, which has no earlier dQ' to compute
    const unsigned first_use = use, last_use = use + blocks * call.to.heads - 1;
    clear(dk);
    clear(dv);
    read_terms(use);
    shared.k_gate.await_full(number);
    shared.v_gate.await_full(number);
    differentiate(false, use == last_use);
    start_dk();
    centre_keys(call, shared, group);
    publish_ds();
    await_products<0>(dv, dk);
    pin(p);
    pin(ds);
    shared.d_out_gate.release_own(use);
    shared.q_gate.release(use);

    // Each later block, with dQ' of the one before
    NO_UNROLL while (use++ != last_use) {
      read_terms(use);
      differentiate(use == last_use, use == last_use);
      start_dq(use - 1);
      start_dk();
      await_products<2>(dv);
      pin(p);
      shared.d_out_gate.release_own(use);
      shared.share_gates[group].await_empty(use - 1);
      publish_ds();
      await_products<1>(dq);
      hand_over(use - 1);
      await_products<0>(dk);
      pin(ds);
      shared.q_gate.release(use);
    }

    // The last dQ', and the stores of dV and dK
    const Tokens keys = work.sequence.keys(work.head);
    shared.queue.release(number);
    start_dq(last_use);
    if (last_use == first_use) shared.k_gate.release_own(number);
    call.to.store(call.to.dv, call.to.dv_parts, dv, call.scores.gain() / P_SCALE, call.layout.kv, keys, row);
    shared.share_gates[group].await_empty(last_use);
    await_products<0>(dq);
    hand_over(last_use);
    call.to.store(call.to.dk, call.to.dk_parts, dk, call.scores.slope_factor, call.layout.kv, keys, row);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gate.init(2);
    shared.d_out_gate.init(256, 1 + 32);
    shared.k_gate.init(256);
    shared.v_gate.init(2);
    shared.ds_gate.init(2, 8);
    shared.share_gates[0].init(1, 4);
    shared.share_gates[1].init(1, 4);
    shared.queue.init(256 + 32 + 2);
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) call.schedule.run<true, BLOCK_KV, BLOCK_Q>(call.layout, shared.queue);
    else if (warp == 1) load(call, shared);
    else if (elected()) {
      add_shares(call, shared, warp - 2);
      await_global_writes();
    }
  } else {
    grow_registers<232>();
    compute(call, shared, warp / 4 - 1);
  }
}
