// The backward pass at head dims above 128, where dK and dV do not fit the registers beside the scores.
//
// A SCORE task computes S = Q K' and dP = dO V' for 128 queries and 256 keys, streaming over the head dim, and writes P
// and dS to a slab in global memory. The other tasks are plain products for 128 rows of a gradient:
//
//   dQ = dS K    dK = dS' Q    dV = P' dO
//
// Each of the five products is computed once and nothing is added atomically, so the result is deterministic. All tasks
// stream through one ring, 64 along the summed dimension at a time, and each of two warpgroups takes 64 of the rows.
#include "mask.cuh"
#include "rebuild.cuh"
#include "slab_schedule.cuh"
#include "store.cuh"

constexpr int STAGES = 4;

struct Backward {
  Source q, k, v, d_out;  // with boxes of 64 rows
  Layout layout;
  Scores scores;
  Statistics statistics;
  Slabs slabs;
  Target<DIM> dq, dk;
  Target<VALUE_DIM> dv;
};

union Stage {
  struct {
    Tile<CELL, 64> queries;
    Tile<2 * CELL, 64> keys;
  } score;
  struct {
    BlockTile<64, 64> left[2];
    Tile<64, 256> right;
  } product;
};

struct Shared {
  Ring<Stage, STAGES> stages;
  Ring<QueryTerms<CELL>, Queue<Task>::SLOTS> terms;  // they come and go with the tasks
  Gate<STAGES> gate;
  Barrier terms_full[Queue<Task>::SLOTS], done[Queue<Task>::SLOTS];
  Queue<Task> queue;
  Sequence walked[32];
};

constexpr int BOX_BYTES = sizeof(Tile<64, 64>);

// The next task is asked for when about a ring's worth of this one is left to load.
DEVICE Barrier& next_stage(Shared& shared, unsigned use, int left, bool is_first, int boxes) {
  if (left == LEAD || (is_first && left < LEAD)) shared.queue.ask();
  return shared.gate.await_empty(use).expect(boxes * BOX_BYTES);
}

DEVICE void load_scores(const Backward& call, Shared& shared, const Task& task, unsigned& use) {
  constexpr int K_PANELS = ceil_div(DIM, 64), PANELS = K_PANELS + ceil_div(VALUE_DIM, 64);
  const Tokens queries = task.sequence.queries(task.head), keys = task.sequence.keys(task.head / call.layout.group);
  const int row = task.tile * CELL, column = task.start * CELL, boxes = 2 * (task.stop - task.start);
  NO_UNROLL for (int i = 0; i < PANELS; i++, use++) {
    Barrier& full = next_stage(shared, use, PANELS - 1 - i, i == 0, 2 + boxes);
    auto& stage = shared.stages[use].score;
    const int panel = 64 * (i < K_PANELS ? i : i - K_PANELS);
    UNROLL for (int box = 0; box < 2; box++)
      (i < K_PANELS ? call.q : call.d_out).copy(stage.queries.panels[0][64 * box], full, queries, row + 64 * box, panel);
    NO_UNROLL for (int box = 0; box < boxes; box++)
      (i < K_PANELS ? call.k : call.v).copy(stage.keys.panels[0][64 * box], full, keys, column + 64 * box, panel);
  }
}

// From the last rows to the first, so that the tasks of a causal slab read the same rows at the same time.
DEVICE void load_product(const Backward& call, Shared& shared, const Task& task, unsigned& use) {
  const bool is_dq = task.kind == Kind::DQ, is_dv = task.kind == Kind::DV;
  const Source& source = is_dq ? call.k : is_dv ? call.d_out : call.q;
  const int step = is_dv ? ValueParts::STEP : KeyParts::STEP, heads = is_dq ? 1 : call.layout.group;
  Tokens from = is_dq ? task.sequence.keys(task.head / call.layout.group) : task.sequence.queries(task.head * heads);
  const unsigned first_use = use;
  int left = (task.stop - task.start) * heads;
  NO_UNROLL for (int half = task.stop - 1; left > 0; half--, from.head -= heads) {
    NO_UNROLL for (int head = 0; head < heads; head++, from.head++, use++) {
      const Cell& cell = call.slabs.cell(task, head, is_dq ? task.tile : half / 2, is_dq ? half / 2 : task.tile);
      const auto& matrix = is_dv ? cell.p : cell.ds;
      Barrier& full = next_stage(shared, use, --left, use == first_use, 2 + step / 64);
      auto& stage = shared.stages[use].product;
      UNROLL for (int group = 0; group < 2; group++)
        stage.left[group].load(is_dq ? &matrix[group][half % 2] : &matrix[half % 2][group], full);
      NO_UNROLL for (int i = 0; i < step / 64; i++)
        source.copy(stage.right.panels[i], full, from, 64 * half, task.part * step + 64 * i);
    }
  }
}

DEVICE void load(const Backward& call, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Task& task = shared.queue.get(number);
    if (task.kind == Kind::END) return;
    if (task.kind == Kind::SCORE) load_scores(call, shared, task, use);
    else load_product(call, shared, task, use);
  }
}

DEVICE void load_terms(const Backward& call, Shared& shared) {
  for (unsigned number = 0;; number++) {
    const Task& task = shared.queue.get(number);
    if (task.kind == Kind::END) return;
    Barrier& full = shared.terms_full[number % Queue<Task>::SLOTS];
    if (task.kind != Kind::SCORE) full.arrive();
    else shared.terms[number].load(call.statistics, call.layout.q, full, task.sequence.queries(task.head), task.tile * CELL);
    shared.queue.release(number);
  }
}

// Counting a task waits for its stores to land, which the computing warps have no time for.
DEVICE void count_tasks(const Backward& call, Shared& shared) {
  for (unsigned number = 0;; number++) {
    const Task& task = shared.queue.get(number);
    if (task.kind == Kind::END) return;
    shared.done[number % Queue<Task>::SLOTS].await(number / Queue<Task>::SLOTS);
    if (lane() == 0) count(call.slabs.counters + task.counter);
    shared.queue.release(number);
  }
}

// Runs a product through the ring: start(stage, i) for each stage, and meanwhile(i) under it.
template <int N, class Start, class Meanwhile>
DEVICE void stream(Shared& shared, unsigned& use, float (&d)[N], int stages, Start start, Meanwhile meanwhile) {
  UNROLL for (int i = 0; i < stages; i++, use++) {
    shared.gate.await_full(use);
    start(shared.stages[use], i);
    if (i > 0) await_products<1>(), shared.gate.release(use - 1);
    meanwhile(i);
  }
  await_products<0>(d);
  shared.gate.release(use - 1);
}

template <int BLOCKS>
DEVICE void score(const Backward& call, Shared& shared, unsigned number, unsigned& use, int group) {
  constexpr int PAIRS = BLOCKS * CELL / 4;
  const Task& task = shared.queue.get(number);
  float x[2 * PAIRS];
  Pair p[PAIRS], weights[PAIRS];
  const auto multiply = [&](Stage& stage, int i) {
    start_product<4>(x, stage.score.queries.by_columns(64 * group), stage.score.keys.by_columns(), i > 0);
  };
  stream(shared, use, x, ceil_div(DIM, 64), multiply, [](int) {});

  shared.terms_full[number % Queue<Task>::SLOTS].await(number / Queue<Task>::SLOTS);
  const QueryTerms<CELL>& terms = shared.terms[number];
  const auto query = [&](int i) { return 64 * group + thread_row() + 8 * half_of(i); };
  call.scores.cap(x);
  hide(x, task.sequence.band, task.tile * CELL + 64 * group, task.start * CELL);
  if (terms.any_huge()) rebuild(p, weights, x, [&](int i) { return terms.exact_exponent(x[i], query(i), call.scores); });
  else rebuild(p, weights, x, [&](int i) { return terms.exponent(x[i], query(i), call.scores); });

  Pair* places[BLOCKS];
  UNROLL for (int i = 0; i < BLOCKS; i++) places[i] = call.slabs.cell(task, 0, task.tile, task.start + i).p[group][0].own();
  const auto store = [&](int i, Pair pair, int offset = 0) {
    store_streaming(places[i / 32] + offset + i / 16 % 2 * (BOX_BYTES / 4) + BlockTile<64, 64>::place(i % 16), pair);
  };
  constexpr int V_PANELS = ceil_div(VALUE_DIM, 64), EACH = SOFTCAP ? 0 : ceil_div(PAIRS, V_PANELS);
  if (SOFTCAP) UNROLL for (int i = 0; i < PAIRS; i++) store(i, p[i]);
  pin(SOFTCAP ? weights : p);
  stream(shared, use, x, V_PANELS, multiply, [&](int panel) {
    UNROLL for (int i = panel * EACH; i < (panel + 1) * EACH; i++)
      if (i < PAIRS) store(i, p[i]);
  });
  const float delta[2] = {terms.delta[query(0)], terms.delta[query(2)]};
  UNROLL for (int i = 0; i < PAIRS; i++)
    store(i, score_gradients(SOFTCAP ? weights[i] : p[i], x[2 * i] - delta[i % 2], x[2 * i + 1] - delta[i % 2]), sizeof(Cell::p) / 4);
}

template <bool OF_KEYS, int WIDTH>
DEVICE void product(const Backward& call, Shared& shared, const Task& task, unsigned& use, int group,
                    const Target<WIDTH>& target, float factor) {
  float d[Parts<WIDTH>::COLUMNS / 2];
  constexpr int RUNS = sizeof(d) / sizeof(float4);
  const int thread = 128 * group + threadIdx.x % 128;
  const float4* from = task.carried_in;
  UNROLL for (int i = 0; i < RUNS; i++) {
    const float4 x = from ? __ldcg(from + 256 * i + thread) : float4{};
    d[4 * i] = x.x, d[4 * i + 1] = x.y, d[4 * i + 2] = x.z, d[4 * i + 3] = x.w;
  }
  pin(d);
  const auto multiply = [&] {
    shared.gate.await_full(use);
    const auto& stage = shared.stages[use++].product;
    if constexpr (OF_KEYS) start_product<4>(d, stage.left[group].by_rows(), stage.right.by_rows(), true);
    else start_product<4>(d, stage.left[group].by_columns(), stage.right.by_rows(), true);
  };
  multiply();
  NO_UNROLL for (int left = uniform((task.stop - task.start) * (OF_KEYS ? call.layout.group : 1)); left > 1; left--) {
    multiply();
    await_products<1>();
    shared.gate.release(use - 2);
  }
  await_products<0>(d);
  shared.gate.release(use - 1);

  if (float4* to = task.carried_out) {
    UNROLL for (int i = 0; i < RUNS; i++) to[256 * i + thread] = {d[4 * i], d[4 * i + 1], d[4 * i + 2], d[4 * i + 3]};
  } else {
    const Tokens rows = OF_KEYS ? task.sequence.keys(task.head) : task.sequence.queries(task.head);
    target.store(d, {factor, factor}, OF_KEYS ? call.layout.kv : call.layout.q, rows, task.tile * CELL + 64 * group,
                 task.part * Parts<WIDTH>::STEP);
  }
}

DEVICE void compute(const Backward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Task& task = shared.queue.get(number);
    const Kind kind = Kind(uniform(int(task.kind)));
    if (kind == Kind::END) return;
    if (kind == Kind::DQ) product<false>(call, shared, task, use, group, call.dq, call.scores.slope());
    else if (kind == Kind::DK) product<true>(call, shared, task, use, group, call.dk, call.scores.slope());
    else if (kind == Kind::DV) product<true>(call, shared, task, use, group, call.dv, 1 / P_SCALE);
    else if (uniform(task.stop - task.start) == 2) score<2>(call, shared, number, use, group);
    else score<1>(call, shared, number, use, group);
    shared.done[number % Queue<Task>::SLOTS].arrive_as_warp();
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward_slab(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.gate.init(2), shared.queue.init(2);
    for (int slot = 0; slot < Queue<Task>::SLOTS; slot++) shared.terms_full[slot].init(32), shared.done[slot].init(8);
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<56>();
    if (warp == 0) SlabWalk(call.layout, call.slabs, shared.queue, shared.walked[lane()]).walk();
    else if (warp == 2) load_terms(call, shared);
    else if (warp == 3) count_tasks(call, shared);
    else if (elected()) load(call, shared);
  } else {
    grow_registers<224>();
    compute(call, shared, warp / 4 - 1);
  }
}
