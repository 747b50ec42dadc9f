// The backward pass at head dims above 128, where dK and dV do not fit in registers beside the scores. X' is the
// transpose of X. slab.cuh defines slabs and tasks.
//
// A SCORE task computes S = Q K' and dP = dO V' for 128 queries and 256 keys, streaming over the head dim, and writes P
// and dS to a slab in global memory. The other tasks are plain matrix products for 128 rows of a gradient:
//
//   dQ = dS K    dK = dS' Q    dV = P' dO
//
// Each of the five products is computed once and nothing is added atomically, so the result is deterministic. All tasks
// load their operands through one ring buffer, in steps of 64 along the summed dimension.
//
// Warp 0 schedules, warp 1 loads operands, warp 2 loads the per-query terms, and warp 3 tells other blocks when a task
// is done. The other two warpgroups compute 64 of the rows each.
#include "centres.cuh"
#include "mask.cuh"
#include "slab_schedule.cuh"
#include "store.cuh"
#include "terms.cuh"

constexpr int STAGES = 4;
// Before CUDA 12.6, ptxas takes up to minutes if many product instructions write to one wide accumulator. So there, dP
// has an array of its own, and its product is not unrolled.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 6
constexpr bool OLD_PTXAS = true;
#else
constexpr bool OLD_PTXAS = false;
#endif

struct SlabBackward {
  Source q, k, v, d_out;  // their TMA boxes have 64 rows
  Layout layout;
  Statistics statistics;
  Centres centres;
  Slabs slabs;
  Element *dq, *dk, *dv;
  Scores scores;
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
  Ring<QueryTerms<CELL>, Queue<Task>::SLOTS> terms;  // one for each slot of the queue
  Gate<STAGES> gate;
  Barrier terms_full[Queue<Task>::SLOTS], done[Queue<Task>::SLOTS];
  Queue<Task> queue;
  HalfLists lists;
  Sequence walked[32];
};

constexpr int BOX_BYTES = sizeof(Tile<64, 64>);

// How many halves of blocks a task sums over, and which is number n of them.
DEVICE int halves(const Task& task) { return MASKED ? task.halves : task.stop - task.start; }
DEVICE int half_at(Shared& shared, unsigned number, const Task& task, int n) { return MASKED ? shared.lists[number][n] : task.start + n; }

// Waits for a free stage. When this task has only a few stages left to load, it also asks the scheduler for the next.
DEVICE Barrier& next_stage(Shared& shared, unsigned use, int left, bool is_first, int boxes) {
  constexpr int LEAD = 2;
  if (left == LEAD || (is_first && left < LEAD)) shared.queue.ask();
  return shared.gate.await_empty(use).expect(boxes * BOX_BYTES);
}

DEVICE void load_scores(const SlabBackward& call, Shared& shared, const Task& task, unsigned& use) {
  constexpr int K_PANELS = ceil_div(DIM, 64), PANELS = K_PANELS + ceil_div(VALUE_DIM, 64);
  const Tokens queries = task.sequence.queries(task.head), keys = task.sequence.keys(task.head / call.layout.group);
  const int row = task.tile * CELL, column = task.start * CELL, boxes = 2 * (task.stop - task.start);
  Slice left = call.q[queries], right = call.k[keys];
  NO_UNROLL for (int i = 0, panel = 0; i < PANELS; i++, panel += 64, use++) {
    if (i == K_PANELS) {
      left = call.d_out[queries];
      right = call.v[keys];
      panel = 0;
    }
    Barrier& full = next_stage(shared, use, PANELS - 1 - i, i == 0, 2 + boxes);
    auto& stage = shared.stages[use].score;
    UNROLL for (int box = 0; box < 2; box++) left.copy(stage.queries.panels[0][64 * box], full, row + 64 * box, panel);
    UNROLL for (int box = 0; box < 4; box++)
      if (box < boxes) right.copy(stage.keys.panels[0][64 * box], full, column + 64 * box, panel);
  }
}

// Loads from the last rows to the first, so that the tasks of a causal slab read the same rows at the same time.
template <Kind KIND, int STEP>
DEVICE void load_product(const SlabBackward& call, Shared& shared, const Task& task, const Source& source, unsigned number, unsigned& use) {
  constexpr bool IS_DQ = KIND == Kind::DQ;
  const int heads = IS_DQ ? 1 : call.layout.group;
  Tokens from = IS_DQ ? task.sequence.keys(task.head / call.layout.group) : task.sequence.queries(task.head * heads);
  const unsigned first_use = use;
  int left = halves(task) * heads;
  NO_UNROLL for (int n = halves(task) - 1; left > 0; n--, from.head -= heads) {
    const int half = half_at(shared, number, task, n);
    NO_UNROLL for (int head = 0; head < heads; head++, from.head++, use++) {
      const Cell& cell = call.slabs.cell(task, head, IS_DQ ? task.tile : half >> 1, IS_DQ ? half >> 1 : task.tile);
      const auto& matrix = KIND == Kind::DV ? cell.p : cell.ds;
      const Slice rows = source[from];
      Barrier& full = next_stage(shared, use, --left, use == first_use, 2 + STEP / 64);
      auto& stage = shared.stages[use].product;
      UNROLL for (int group = 0; group < 2; group++)
        load_bytes(stage.left[group], IS_DQ ? &matrix[group][half & 1] : &matrix[half & 1][group], full);
      UNROLL for (int i = 0; i < STEP / 64; i++) rows.copy(stage.right.panels[i], full, 64 * half, task.part * STEP + 64 * i);
    }
  }
}

DEVICE void load(const SlabBackward& call, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Task task = shared.queue.take(number);
    if (task.kind == Kind::END) return;
    if (MASKED && task.halves == 0) shared.queue.ask();
    else if (task.kind == Kind::SCORE) load_scores(call, shared, task, use);
    else if (task.kind == Kind::DQ) load_product<Kind::DQ, KeyParts::STEP>(call, shared, task, call.k, number, use);
    else if (task.kind == Kind::DK) load_product<Kind::DK, KeyParts::STEP>(call, shared, task, call.q, number, use);
    else load_product<Kind::DV, ValueParts::STEP>(call, shared, task, call.d_out, number, use);
  }
}

DEVICE void load_terms(const SlabBackward& call, Shared& shared) {
  for (unsigned number = 0;; number++) {
    const Task& task = shared.queue.get(number);
    if (task.kind == Kind::END) return;
    Barrier& full = shared.terms_full[number % Queue<Task>::SLOTS];
    if (task.kind != Kind::SCORE) full.arrive();
    else load_terms(shared.terms[number], call.statistics, call.layout.q, full, task.sequence.queries(task.head), task.tile * CELL);
    shared.queue.release(number);
  }
}

DEVICE void await_terms(Shared& shared, unsigned number) {
  shared.terms_full[number % Queue<Task>::SLOTS].await(number / Queue<Task>::SLOTS);
}

// Counts finished tasks in global memory. That waits for the task's stores, so it is kept off the computing warps.
DEVICE void count_tasks(const SlabBackward& call, Shared& shared) {
  for (unsigned number = 0;; number++) {
    const Task& task = shared.queue.get(number);
    if (task.kind == Kind::END) return;
    await_terms(shared, number);  // compute-sanitizer's synccheck wants a wait for every phase
    shared.done[number % Queue<Task>::SLOTS].await(number / Queue<Task>::SLOTS);
    if (lane() == 0) count(call.slabs.counters + task.counter);
    shared.queue.release(number);
  }
}

// Runs one matrix product over `stages` stages of the ring buffer. start(stage, adds) issues a stage, and meanwhile(i)
// does other work while it runs. Unrolling costs compile time, so callers ask for it only if `meanwhile` needs it.
template <int UNROLLED, int N, class Start, class Meanwhile>
DEVICE void stream(Shared& shared, unsigned& use, float (&d)[N], int stages, Start start, Meanwhile meanwhile) {
  shared.gate.await_full(use);
  start(shared.stages[use++], false);
  meanwhile(0);
#pragma unroll UNROLLED
  for (int i = 1; i < stages; i++, use++) {
    shared.gate.await_full(use);
    start(shared.stages[use], true);
    await_products<1>();
    shared.gate.release(use - 1);
    meanwhile(i);
  }
  await_products<0>(d);
  shared.gate.release(use - 1);
}

template <int BLOCKS>
DEVICE void score(const SlabBackward& call, Shared& shared, unsigned number, unsigned& use, int group) {
  constexpr int PAIRS = BLOCKS * CELL / 4, V_PANELS = ceil_div(VALUE_DIM, 64);
  const Task& task = shared.queue.get(number);
  Cell* cells[BLOCKS];
  UNROLL for (int i = 0; i < BLOCKS; i++) cells[i] = &call.slabs.cell(task, 0, task.tile, task.start + i);
  float x[2 * PAIRS];
  Pair p[PAIRS];
  const auto multiply = [&](float (&d)[2 * PAIRS]) {
    return [&d, group](Stage& stage, bool adds) {
      start_product<4>(d, stage.score.queries.by_columns(64 * group), stage.score.keys.by_columns(), adds);
    };
  };

  // S = Q K'
  stream<1>(shared, use, x, ceil_div(DIM, 64), multiply(x), [](int) {});

  // P from S
  await_terms(shared, number);
  const QueryTerms<CELL>& terms = shared.terms[number];
  const auto query = [&](int i) { return 64 * group + thread_row() + 8 * half_of(i); };
  const auto store = [&](auto matrix, int i, Pair pair) {
    Pair* to = (cells[i / 32]->*matrix)[group][i / 16 % 2].own() + BlockTile<64, 64>::place(i % 16);
    asm volatile("st.global.b32 [%0], %1;" ::"l"(to), "r"(pair));
  };
  const auto store_sums = [&](const float (&sums)[2]) {
    UNROLL for (int half = 0; half < 2; half++) cells[0]->sums[query(2 * half)] = quad_sum(sums[half]);
    if (BLOCKS == 2) cells[BLOCKS - 1]->sums[query(0)] = cells[BLOCKS - 1]->sums[query(2)] = 0;
  };
  const Place<false> at = {task.sequence, task.head, task.tile * CELL + 64 * group, task.start * CELL};
  if (!CURVED && !AT_ONCE) call.scores.change(x, at);
  hide<!PLAIN>(x, task.sequence.band, at.row, at.column);  // a changed score may be huge in rows past the end
  call.scores.mask(x, at, task.part);
  float sums[2] = {};
  if constexpr (AT_ONCE) {
    float dp[2 * PAIRS];
    stream<1>(shared, use, dp, V_PANELS, multiply(dp), [](int) {});
    differentiate_at_once(x, dp, call.scores, at, terms, query);
    UNROLL for (int i = 0; i < PAIRS; i++) {
      store(&Cell::p, i, pack(x[2 * i], x[2 * i + 1]));
      store(&Cell::ds, i, pack(dp[2 * i], dp[2 * i + 1]));
      sums[i % 2] += dp[2 * i] + dp[2 * i + 1];
    }
    return store_sums(sums);
  }
  if (CURVED) {  // too few registers for both paths, or for both P and the weights, so P is stored at once
    UNROLL for (int i = 0; i < PAIRS; i++) {
      const auto exponent = [&](float score) { return terms.exact_exponent(score, query(2 * i), call.scores); };
      const float2 first = rebuild_from_product(x[2 * i], call.scores, at[2 * i], exponent);
      const float2 second = rebuild_from_product(x[2 * i + 1], call.scores, at[2 * i + 1], exponent);
      store(&Cell::p, i, pack(first.x, second.x));
      p[i] = pack(first.y, second.y);
    }
  } else {
    float scale = call.scores.unit_log2, offsets[2] = {terms.offset[query(0)], terms.offset[query(2)]};
    if (terms.any_huge()) {
      UNROLL for (int i = 0; i < 2 * PAIRS; i++) x[i] = terms.exact_log(x[i], query(i), call.scores);
      scale = LOG2E;
      offsets[0] = offsets[1] = -P_SCALE_LOG2;
    }
    rebuild(p, x, [&](int i) { return fmaf(x[i], scale, -offsets[half_of(i)]); });
  }

  // dP = dO V'. Unless the score is curved, P is stored while this product runs.
  constexpr int SPREAD = CURVED || OLD_PTXAS ? 1 : V_PANELS, EACH = ceil_div(PAIRS, SPREAD);
  float fresh[2 * PAIRS];
  auto& dp = OLD_PTXAS ? fresh : x;
  settle(p);  // or the compiler moves the exponentials after the next product, which needs their registers, and spills
  pin(p);
  stream<SPREAD>(shared, use, dp, V_PANELS, multiply(dp), [&](int panel) {
    UNROLL for (int i = 0; i < PAIRS; i++)
      if (!CURVED && i / EACH == panel) store(&Cell::p, i, p[i]);
  });

  // dS, and the sums of its rows
  const float delta[2] = {terms.delta[query(0)], terms.delta[query(2)]};
  UNROLL for (int i = 0; i < PAIRS; i++) {
    const float2 weights = unpack(p[i]);
    const float first = score_gradient(weights.x, dp[2 * i], delta[i % 2]);
    const float second = score_gradient(weights.y, dp[2 * i + 1], delta[i % 2]);
    store(&Cell::ds, i, pack(first, second));
    sums[i % 2] += first + second;
  }
  store_sums(sums);
}

// Turns a task's dS K into dS (K - centre).
template <int N>
DEVICE void take_out_centre(const SlabBackward& call, Shared& shared, unsigned number, const Task& task, int group, float (&dq)[N]) {
  const Pair* centre = call.centres.of(call.layout, task.sequence.number, task.head / call.layout.group);
  float sums[2] = {};
  const auto add = [&](int block) {
    const float* from = call.slabs.cell(task, 0, task.tile, block).sums + 64 * group + thread_row();
    sums[0] += __ldcg(from);
    sums[1] += __ldcg(from + 8);
  };
  if (MASKED) {
    const int* list = shared.lists[number];
    for (int n = lane() % 4; n < task.halves; n += 4)
      if (n == 0 || list[n - 1] / 2 != list[n] / 2) add(list[n] / 2);
  } else {
    for (int block = task.start / 2 + lane() % 4; 2 * block < task.stop; block += 4) add(block);
  }
  sums[0] = quad_sum(sums[0]);
  sums[1] = quad_sum(sums[1]);
  UNROLL for (int i = 0; i < N; i += 2) {
    const int column = task.part * KeyParts::STEP + thread_column() + column_of(i);
    const float2 c = unpack(column < DIM ? __ldg(centre + column / 2) : 0);
    dq[i] -= sums[half_of(i)] * c.x;
    dq[i + 1] -= sums[half_of(i)] * c.y;
  }
}

// A dQ, dK or dV task. They share one function, because three would double the time to compile.
template <int WIDTH>
DEVICE void product(const SlabBackward& call, Shared& shared, unsigned number, const Task& task, Kind kind, unsigned& use, int group) {
  float d[Parts<WIDTH>::COLUMNS / 2];
  constexpr int RUNS = sizeof(d) / sizeof(float4);
  const int thread = 128 * group + threadIdx.x % 128;

  // Start from an earlier slab's partial sum, if there is one
  const float4* from = task.carried_in;
  UNROLL for (int i = 0; i < RUNS; i++) {
    const float4 x = from ? __ldcg(from + 256 * i + thread) : float4{};
    d[4 * i] = x.x;
    d[4 * i + 1] = x.y;
    d[4 * i + 2] = x.z;
    d[4 * i + 3] = x.w;
  }
  if (WIDTH == DIM && kind == Kind::DQ && call.centres.data) take_out_centre(call, shared, number, task, group, d);
  pin(d);

  // Add this slab's part
  const auto multiply = [&](Stage& stage, bool) {
    start_product<4>(d, stage.product.left[group].by_columns(), stage.product.right.by_rows(), true);
  };
  const auto multiply_transposed = [&](Stage& stage, bool) {
    start_product<4>(d, stage.product.left[group].by_rows(), stage.product.right.by_rows(), true);
  };
  if (const int steps = uniform(halves(task)); !MASKED || steps > 0) {
    if (WIDTH == DIM && kind == Kind::DQ) stream<1>(shared, use, d, steps, multiply, [](int) {});
    else stream<1>(shared, use, d, steps * call.layout.group, multiply_transposed, [](int) {});
  }

  // Leave a partial sum for a later slab, or store the gradient
  if (float4* to = task.carried_out) {
    UNROLL for (int i = 0; i < RUNS; i++) to[256 * i + thread] = {d[4 * i], d[4 * i + 1], d[4 * i + 2], d[4 * i + 3]};
  } else {
    const Target<WIDTH> target = {kind == Kind::DQ ? call.dq : kind == Kind::DK ? call.dk : call.dv};
    const float factor = kind == Kind::DV ? call.scores.gain() / P_SCALE : call.scores.slope_factor;
    const Tokens rows = kind == Kind::DQ ? task.sequence.queries(task.head) : task.sequence.keys(task.head);
    target.store(d, {factor, factor}, kind == Kind::DQ ? call.layout.q : call.layout.kv, rows,
                 task.tile * CELL + 64 * group, task.part * Parts<WIDTH>::STEP);
  }
}

DEVICE void compute(const SlabBackward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Task& task = shared.queue.get(number);
    const Kind kind = Kind(uniform(int(task.kind)));
    if (kind == Kind::END) return;
    if (VALUE_DIM != DIM && kind == Kind::DV) product<VALUE_DIM>(call, shared, number, task, kind, use, group);
    else if (kind != Kind::SCORE) product<DIM>(call, shared, number, task, kind, use, group);
    else if (uniform(task.stop - task.start) == SCORE_CELLS) score<SCORE_CELLS>(call, shared, number, use, group);
    else if (SCORE_CELLS > 1 && (!MASKED || uniform(task.halves) > 0)) score<1>(call, shared, number, use, group);
    shared.done[number % Queue<Task>::SLOTS].arrive();
    shared.queue.release(number);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward_slab(const __grid_constant__ SlabBackward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.gate.init(2);
    shared.queue.init(256 + 2 * 32 + 1);
    for (int slot = 0; slot < Queue<Task>::SLOTS; slot++) {
      shared.terms_full[slot].init(32);
      shared.done[slot].init(256);
    }
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<56>();
    if (warp == 0) SlabWalk(call.layout, call.slabs, shared.queue, shared.lists, shared.walked[lane()]).walk();
    else if (warp == 2) load_terms(call, shared);
    else if (warp == 3) count_tasks(call, shared);
    else if (elected()) load(call, shared);
  } else {
    grow_registers<224>();
    compute(call, shared, warp / 4 - 1);
  }
}
