// What the fused backward kernels share. X' is the transpose of X.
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
// With ONE_TILE no sequence has more keys. A share is then the whole sum, and those two warps store it as dQ.
#pragma once
#include "centres.cuh"
#include "mask.cuh"
#include "query_sums.cuh"
#include "schedule.cuh"
#include "terms.cuh"

constexpr int BLOCK_KV = 128;

// Each warpgroup has SHARES. It takes every other panel of the head dim, and of an odd last one half the queries.
constexpr int SHARES = ceil_div(QuerySums::PANELS, 2);

struct QueryShare {
  int panel, start, queries;
};

constexpr QueryShare share_of(int group, int n = 0) {
  return 2 * n + 1 < QuerySums::PANELS ? QueryShare{2 * n + group, 0, BLOCK_Q} : QueryShare{2 * n, group * BLOCK_Q / 2, BLOCK_Q / 2};
}

struct Backward {
  Source q, k, v, d_out;
  Layout layout;
  Schedule schedule;
  Statistics statistics;
  Centres centres;
  QuerySums sums;
  Target<DIM> dq;   // with ONE_TILE
  KeyGradients to;  // Work::head counts its parts
  Scores scores;
};

struct Shared {
  Tile<BLOCK_KV, DIM> k;
  Tile<BLOCK_KV, VALUE_DIM> v;
  Ring<Tile<BLOCK_Q, DIM>, STAGES> q;
  Ring<Tile<BLOCK_Q, VALUE_DIM>, STAGES> d_out;
#if DIM <= 128
  Tile<BLOCK_KV, 64> centred[2];  // each warpgroup's panel of K, for dQ'
#endif
  Ring<BlockTile<BLOCK_KV, BLOCK_Q>, 2> ds;
  float4 shares[2][share_of(0).queries / QuerySums::SLOT * 128];  // as in `QuerySums`
  Ring<QueryTerms<BLOCK_Q>, STAGES> terms;  // guarded by d_out_gate
  uint4 centre[Centres::PAIRS / 4];         // guarded by k_gate. With REMAINDERS it holds ones
  Gate<STAGES> q_gate, d_out_gate;
  Gate<2> ds_gate;
  Gate<1> k_gate, v_gate, share_gates[2];
  Queue<Work> queue;

  // With REMAINDERS they follow the share of the last panel.
  DEVICE float* remainders(int group) { return &shares[group][BLOCK_Q / 16 * 128].x; }
};

DEVICE void load_keys(const Backward& call, Shared& shared, const Work& work, unsigned number) {
  const Tokens keys = work.sequence.keys(work.head / call.to.parts);
  const bool centres = !QuerySums::REMAINDERS && call.centres.data;
  Barrier& full = shared.k_gate.await_empty(number).expect(sizeof(shared.k) + (centres ? sizeof(shared.centre) : 0));
  shared.k.load(call.k[keys], full, work.row);
  if (centres) load_bytes(shared.centre, call.centres.of(call.layout, work.sequence.number, keys.head), full);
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
      const int column = walk.column();
      const int earlier = MASKED ? walk.turn() : work.row / BLOCK_KV - work.sequence.band.seen(column, BLOCK_Q).start / BLOCK_KV;
      const auto slot = [&](int n) { return first_slot + (column + share_of(group, n).start) / QuerySums::SLOT; };
      const auto slots = [&](int n) {
        const QueryShare share = share_of(group, n);
        return MASKED && earlier < 0 ? 0 : ceil_div(min(share.queries, work.sequence.band.rows - column - share.start), QuerySums::SLOT);
      };
      const bool stores = !MASKED && earlier == 0;
      NO_UNROLL for (int head = work.head * call.to.heads; head < (work.head + 1) * call.to.heads; head++) {
        unsigned* turn = call.sums.turn(call.layout, head, group, slot(0));
        if (slots(0) > 0 && earlier > 0) await_count(turn, call.sums.in_order ? earlier : 1);
        UNROLL for (int n = SHARES - 1; n >= 0; n--, use++) {
          shared.share_gates[group].await_full(use);
          publish_shared();
          const int panel = share_of(group, n).panel;
          float4* sums = call.sums.at(call.layout, head, panel, slot(n));
          if (n > 0 && slots(0) > 0)
            send_to_global(call.sums.remainders(call.layout, head, group, slot(0)), shared.remainders(group), slots(0) * 32, !stores);
          if (slots(n) > 0) send_to_global(sums, shared.shares[group], slots(n) * 16 * QuerySums::threads(panel), !stores);
          shared.share_gates[group].empty[0].arrive();
        }
        if (slots(0) > 0 && (stores || call.sums.in_order)) {
          await_global_writes();
          count(turn);
        }
      }
    }
  }
}

// Takes the place of `add_shares` with ONE_TILE. Run by a whole warp. Under a mask dQ starts as zeros.
DEVICE void store_shares(const Backward& call, Shared& shared, int group) {
  constexpr int WIDTH = DIM < 64 ? DIM : 64;
  const QueryShare share = share_of(group);
  const int threads = QuerySums::threads(share.panel);
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    if (work.blocks == 0) return;
    const Sequence& sequence = work.sequence;
    Walk<BLOCK_Q> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, walk.next()) {
      const int first = walk.column() + share.start, rows = min(share.queries, sequence.band.rows - first);
      NO_UNROLL for (int head = work.head * call.to.heads; head < (work.head + 1) * call.to.heads; head++, use++) {
        Element* to = call.dq.data + call.layout.q.token_major(sequence.batch, sequence.q_start + first + quad(), head) * DIM;
        const float4* from = shared.shares[group] + lane();
        shared.share_gates[group].await_full(use);
        NO_UNROLL for (int row = 0; row < rows; row += QuerySums::SLOT, from += threads, to += QuerySums::SLOT * DIM * call.layout.q.heads) {
          float4 sums[ceil_div(WIDTH, 16)];
          UNROLL for (int i = 0; i < ceil_div(WIDTH, 16); i++) sums[i] = 32 * i < threads ? from[32 * i] : float4{};
          store_slot<WIDTH>(to + 64 * share.panel, row + quad() < rows ? DIM - 64 * share.panel : 0, sums, call.scores.slope_factor);
        }
        shared.share_gates[group].release_own(use);
      }
    }
    shared.queue.release(number);
  }
}

// Passes share number n to the warp that takes it to global memory.
template <int N>
DEVICE void hand_over(Shared& shared, int group, const float (&dq)[N], int n = 0) {
  const int thread = threadIdx.x % 128, threads = QuerySums::threads(share_of(group, n).panel);
  UNROLL for (int i = 0; i < N / 4; i++)
    if (thread < threads) shared.shares[group][i * threads + thread] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
  if (ONE_TILE) shared.share_gates[group].full[0].arrive();  // racecheck follows only a thread's own arrival
  else shared.share_gates[group].full[0].arrive_as_warp();
}

// Where a warpgroup is in its tile: its keys, and a block of queries of one head. It keeps to uniform registers.
class Cursor {
  const Backward& call;
  const Work& work;
  const Band band;

  static DEVICE Band in_uniform(const Band& x) { return {uniform(x.rows), uniform(x.columns), uniform(x.low), uniform(x.high)}; }

 public:
  const int row;  // of the first key

  DEVICE Cursor(const Backward& call, const Work& work, int blocks, int group)
      : call(call), work(work), band(in_uniform(work.sequence.band.transposed())), row(uniform(work.row) + 64 * group),
        walk(call.schedule.lists, uniform(work.column), blocks, work.list), heads_left(call.to.heads) {}

  DEVICE Place<true> place() const { return {work.sequence, (work.head + 1) * call.to.heads - heads_left, row, walk.column()}; }

  // Sets hidden scores to -inf, and says whether there may be any.
  DEVICE bool mask(float (&s)[BLOCK_Q / 2], const Place<true>& at) const {
    const bool on_edge = hide<true>(s, band, row, walk.column());
    call.scores.mask(s, at, walk.is_whole());
    return on_edge || (MASKED && !walk.is_whole());
  }

  DEVICE void next() {
    if (--heads_left) return;
    heads_left = call.to.heads;
    walk.next();
  }

 private:
  Walk<BLOCK_Q> walk;
  int heads_left;
};

// Gives each warp its job. compute(group) is that of the two warpgroups.
template <class Compute>
DEVICE void run(const Backward& call, Shared& shared, Compute compute) {
  if (threadIdx.x == 0) {
    shared.q_gate.init(2);
    shared.d_out_gate.init(256, 1 + 32);
    shared.k_gate.init(256);
    shared.v_gate.init(2);
    shared.ds_gate.init(2, 8);
    for (auto& gate : shared.share_gates) gate.init(ONE_TILE ? 32 : 1, ONE_TILE ? 128 : 4);
    shared.queue.init(256 + 32 + (ONE_TILE ? 64 : 2));
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<DIM <= 128 ? 40 : 24>();
    if (warp == 0) call.schedule.run<true, BLOCK_KV, BLOCK_Q>(call.layout, shared.queue);
    else if (warp == 1) load(call, shared);
    else if (ONE_TILE) store_shares(call, shared, warp - 2);
    else if (elected()) {
      add_shares(call, shared, warp - 2);
      await_global_writes();
    }
  } else {
    grow_registers<DIM <= 128 ? 232 : 240>();
    compute(warp / 4 - 1);
  }
}
