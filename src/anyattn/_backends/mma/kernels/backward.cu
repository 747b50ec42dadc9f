// The backward pass at head dims up to 128. X' is the transpose of X.
//
// With BY_KEYS a thread block keeps ROWS keys and streams BLOCK queries at a time, for each query head of the tile:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    and if FUSED a share of dQ, added to global memory
//
// Otherwise it keeps queries and streams keys, which needs no atomic additions:
//
//   S = Q K'     dP = dO V'     dQ += dS K
//
// Below, "near" operands are those of the scores, q and k, and "far" operands those of dP.
//
// With two STAGES there is one barrier for each block, so a share of dQ is computed one block late. Half of the warps do
// that first and the others last, so that the arithmetic of one half overlaps the products of the other.
#include "centres.cuh"
#include "differentiate.cuh"
#include "grid.cuh"
#include "query_share.cuh"
#include "row_sums.cuh"
#include "store.cuh"

constexpr int QUERIES = BY_KEYS ? BLOCK : ROWS;

struct Backward {
  Strided q, k, v, d_out;
  Layout layout;
  Grid grid;
  Statistics statistics;
  Centres centres;
  QuerySums sums;
  Target<DIM> dq;
  KeyGradients to;
  Scores scores;
};

struct Shared {
  Tile<BLOCK, DIM> near[STAGES];
  Tile<BLOCK, VALUE_DIM> far[STAGES];
#if FUSED
  ScoreGradients ds[STAGES];
#endif
  Resident<DIM, (HELD > 1)>::Room own_near;
  Resident<VALUE_DIM, (HELD > 0)>::Room own_far;
  QueryTerms<QUERIES> terms[BY_KEYS ? STAGES : 1];
  Work work;
};

// A block of columns, for one query head.
struct Step {
  Block block;
  int head;
};

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) backward(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  if (threadIdx.x < 32) {
    const Work found = call.grid.find<BY_KEYS>(layout, blockIdx.x);
    if (lane() == 0) shared.work = found;
  }
  __syncthreads();
  const Work& work = shared.work;
  const Sequence& sequence = work.sequence;
  if (sequence.band.rows == 0) return;

  // What the block keeps
  const int heads = call.grid.query_heads, first_head = work.head * heads;
  const Tokens keys = layout.keys(sequence, first_head / layout.group), own = BY_KEYS ? keys : sequence.queries(first_head);
  const int rows = own.length - work.row;
  const Resident<DIM, (HELD > 1)> own_near(shared.own_near, rows_of(BY_KEYS ? call.k : call.q, own, work.row), rows);
  const Resident<VALUE_DIM, (HELD > 0)> own_far(shared.own_far, rows_of(BY_KEYS ? call.v : call.d_out, own, work.row), rows);
  const auto centre = [&] { return call.centres.data ? call.centres.of(layout, sequence.number, keys.head) : nullptr; };
  const int top = work.row + team_row();
  const Reach reach = Reach::of<true>(BY_KEYS ? sequence.band.transposed() : sequence.band, top, top + 16 * STRIPS - 1);
  TermsCopy<QUERIES> terms;
  if (!BY_KEYS) {
    terms.start(call.statistics, layout.q, own, work.row);
    terms.land(shared.terms[0]);
  }

  // What it streams
  Copy<BLOCK, DIM> near;
  Copy<BLOCK, VALUE_DIM> far;
  const auto start = [&](Step step, int stage) {
    const Tokens tokens = BY_KEYS ? sequence.queries(step.head) : keys;
    const int column = step.block.column;
    near.start(shared.near[stage], rows_of(BY_KEYS ? call.q : call.k, tokens, column), tokens.length - column);
    far.start(shared.far[stage], rows_of(BY_KEYS ? call.d_out : call.v, tokens, column), tokens.length - column);
    if (BY_KEYS) terms.start(call.statistics, layout.q, tokens, column);
  };
  Scan<BY_KEYS, BLOCK> scan(work);
  const auto after = [&](Step step) {
    if (BY_KEYS && step.head + 1 < first_head + heads) return Step{step.block, step.head + 1};
    return Step{call.grid.next(scan, layout, work), first_head};
  };

#if FUSED
  const QueryShare share(centre());
  const int first_slot = layout.first_slot(sequence.number, QuerySums::SLOT);
  const auto add_share = [&](Step step, int stage) {
    if (!step.block.exists()) return;
    float* sums = call.sums.at(layout, step.head, first_slot + step.block.column / QuerySums::SLOT);
    share.add(shared.ds[stage], shared.own_near.planes[0], sums, sequence.band.rows - step.block.column);
  };
#else
  const auto add_share = [](Step, int) {};
#endif

  Sums<DIM> d_near = {};
  Sums<VALUE_DIM> dv = {};
  RowSums row_sums;
  Step earlier = {{-1}}, step = {call.grid.next(scan, layout, work), first_head};
  int stage = 0;
  if (AHEAD && step.block.exists()) start(step, 0);
  NO_UNROLL while (step.block.exists()) {
    // Bring this block's tiles in, and start on the next
    if (STAGES == 1) __syncthreads();
    if (!AHEAD) start(step, stage);
    if (STAGES == 1 && !AHEAD) add_share(earlier, 0);
    near.land(shared.near[stage]);
    far.land(shared.far[stage]);
    if (BY_KEYS) terms.land(shared.terms[stage]);
    if (STAGES == 1 && AHEAD) add_share(earlier, 0);
    await_tiles();
    const Step next = after(step);
    const int other = (stage + 1) % STAGES;
    if (AHEAD && next.block.exists()) start(next, other);
    if (STAGES == 2 && threadIdx.x < THREADS / 2) add_share(earlier, other);

    // P and dS
    Products s, dp;
    inner<BY_KEYS>(s, own_near, shared.near[stage]);
    inner<BY_KEYS>(dp, own_far, shared.far[stage]);
    UNROLL for (int n = 0; n < STRIPS; n++) {
      const Place<BY_KEYS> at = {sequence, step.head, top + 16 * n, step.block.column};
      differentiate(s[n], dp[n], call.scores, at, !reach.covers(at.column, BLOCK), step.block.whole,
                    shared.terms[BY_KEYS ? stage : 0], BY_KEYS ? 0 : at.row - work.row);
    }

    // The gradients
    Rounded p, ds;
    round_weights(p, s);
    round_weights(ds, dp);
#if FUSED
    write_weights(shared.ds[stage], ds);
#endif
    if (BY_KEYS) accumulate(dv, p, shared.far[stage]);
    else row_sums.add(ds);
    accumulate(d_near, ds, shared.near[stage]);
    if (STAGES == 2 && threadIdx.x >= THREADS / 2) add_share(earlier, other);
    earlier = step, step = next, stage = other;
  }
  await_tiles();
  add_share(earlier, (stage + 1) % STAGES);

  const float factor = gradient_factor(call.scores, call.centres, sequence);
  if (!BY_KEYS) row_sums.centre<DIM>(d_near, centre(), 0);
  UNROLL for (int n = 0; n < STRIPS; n++) {
    if (BY_KEYS) {
      const Tokens part = layout.keys(sequence, work.head);
      call.to.store(call.to.dk, call.to.dk_parts, d_near[n], factor, layout.kv, part, top + 16 * n);
      call.to.store(call.to.dv, call.to.dv_parts, dv[n], call.scores.gain() / P_SCALE, layout.kv, part, top + 16 * n);
    } else {
      call.dq.store(d_near[n], {factor, factor}, layout.q, sequence.queries(first_head), top + 16 * n);
    }
  }
}
