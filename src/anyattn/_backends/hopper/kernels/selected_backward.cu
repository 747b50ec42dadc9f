// The backward pass of `masks.selected`: see selected.cuh. X' is the transpose of X.
//
// For each block of keys, one warpgroup computes dP = dO V' and passes it to the other, which computes S = Q K', and
// from the two P and dS. Both then take every other panel of 64 columns of
//
//   dQ += dS K    dK = dS' Q    dV = P' dO
//
// dQ stays in registers. dK and dV are added to float32 sums in global memory, which takes most of the time. So the
// products wait for each other in the simplest way. With JOINED, dV is added to dK first, which halves the additions.
#include "centres.cuh"
#include "rebuild.cuh"
#include "selected.cuh"
#include "store.cuh"

constexpr int PANELS = ceil_div(DIM, 64), VALUE_PANELS = ceil_div(VALUE_DIM, 64);

struct SelectedBackward {
  Selection selection;
  Strided d_out;
  const Element* out;
  Saved saved;
  Element* dq;
  float *dk, *dv;
  Offset centred;  // whether the rows of dS sum to zero: see centres.cuh
  Scores scores;
};

struct Shared {
  Tile<64, DIM> q;
  Tile<64, VALUE_DIM> d_out;
  Ring<Tile<BLOCK, (DIM > VALUE_DIM ? DIM : VALUE_DIM)>, STAGES> slots;
  BlockTile<64, BLOCK> p, ds;
  QueryTerms<64> terms;
  float row_sums[64];  // of the rounded dS
  Pair centre[Centres::PAIRS];
  Gate<STAGES> gate;
  Gate<1> q_gate, d_out_gate;
};

// The two warpgroups get here from different code, which `bar.sync` does not allow.
DEVICE void meet() { asm volatile("barrier.sync %0, 256;" ::"r"(1) : "memory"); }

DEVICE void load(const SelectedBackward& call, Shared& shared) {
  const Selection& from = call.selection;
  NO_UNROLL for (unsigned n = blockIdx.x, number = 0, use = 0; n < from.tasks(); n += gridDim.x) {
    const Task task = from.task(n);
    NO_UNROLL for (int block = 0; block < task.blocks(); block++) {
      const OwnKeys own(task, block);
      if (from.is_latent()) from.load_keys<DIM>(shared.slots, shared.gate, use++, from.k, task, own);
      else from.load_keys<VALUE_DIM>(shared.slots, shared.gate, use++, from.v, task, own);
      if (block == 0) {
        from.load_heads(shared.d_out, shared.d_out_gate, number, call.d_out, task);
        from.load_heads(shared.q, shared.q_gate, number++, from.q, task);
      }
      if (!from.is_latent()) from.load_keys<DIM>(shared.slots, shared.gate, use++, from.k, task, own);
    }
  }
  await_copies();
}

// Run by both warpgroups: the statistics of the tile's rows, four threads to each, and the centre of its keys.
DEVICE void prepare(const SelectedBackward& call, Shared& shared, const Task& task) {
  const Selection& from = call.selection;
  const int thread = threadIdx.x - 128, row = thread / 4;
  const Offset at = from.head_major(task, row);
  const bool sees = row < task.heads && call.saved.log_sum[at] != -INFINITY;
  const Element *out = call.out + from.token_major(task, row) * VALUE_DIM, *d_out = call.d_out.at(task.batch, task.token, task.head + row);
  float delta = 0;
#pragma unroll 8
  for (int column = 8 * lane_in_quad(); column < VALUE_DIM && sees; column += 32)
    delta = dot(eight_at(out + column), eight_at(d_out + column), delta);
  delta = quad_sum(delta) - (sees ? call.saved.lse_gradient(at) : 0);
  if (lane_in_quad() == 0) {
    shared.terms.shift[row] = sees ? call.saved.shift[at] : 0;
    shared.terms.log_sum[row] = sees ? call.saved.log_sum[at] : 0;
    shared.terms.delta[row] = delta;
    if (row < task.heads) call.saved.differentiate_sink(at, task.head + row, delta);
  }
  NO_UNROLL for (int i = thread; i < Centres::PAIRS; i += 256) {
    const bool is_centred = call.centred && task.count > 0 && i < DIM / 2;
    const auto key = [&](int n) { return from.key(from.k, task, __ldg(task.keys + n)) + 2 * i; };
    shared.centre[i] = is_centred ? Centres::estimate(task.count, key) : 0;
  }
}

// Adds an accumulator, times a factor, to 64 columns of the rows of `sums` that start at these offsets, if positive.
// Neighbouring lanes swap halves, so that each adds four neighbours at once.
template <int WIDTH>
DEVICE void scatter(float* sums, const Offset (&rows)[2], int panel, const float (&d)[32], float factor) {
  const bool odd = lane() % 2;
  UNROLL for (int i = 0; i < 32; i += 8)
    UNROLL for (int half = 0; half < 2; half++) {
      const float* x = d + i + 2 * half;
      const float2 kept = {(odd ? x[4] : x[0]) * factor, (odd ? x[5] : x[1]) * factor};
      const float2 got = {across_quad((odd ? x[0] : x[4]) * factor, 1), across_quad((odd ? x[1] : x[5]) * factor, 1)};
      const int column = 64 * panel + 2 * i + 8 * odd + lane_in_quad() / 2 * 4;
      if (rows[half] >= 0 && (WIDTH % 64 == 0 || column < WIDTH))
        add_to(sums + rows[half] * WIDTH + column, odd ? float4{got.x, got.y, kept.x, kept.y} : float4{kept.x, kept.y, got.x, got.y});
    }
}

// Leaves P and dS in shared memory. dP gets from one warpgroup to the other in the places that those then take.
template <int GROUP>
DEVICE void differentiate(const SelectedBackward& call, Shared& shared, const Task& task, int block, unsigned& use, float (&row_sums)[2]) {
  float x[BLOCK / 2];
  Pair *first = shared.p.own(), *second = shared.ds.own();
  await_tile<true>(shared.gate, use);
  if (GROUP == 1) {
    start_product<ceil_div(VALUE_DIM, 16)>(x, shared.d_out.by_columns(), shared.slots[use].by_columns(), false);
    await_products<0>(x);
  }
  if (!call.selection.is_latent()) {
    shared.gate.release_own(use++);
    await_tile<true>(shared.gate, use);
  }
  if (GROUP == 0) {
    start_product<ceil_div(DIM, 16)>(x, shared.q.by_columns(), shared.slots[use].by_columns(), false);
    await_products<0>(x);
    task.hide(x, block);
  }
  meet();
  UNROLL for (int i = 0; i < BLOCK / 4 && GROUP == 1; i++) {
    first[shared.p.place(i)] = __float_as_int(x[2 * i]);
    second[shared.p.place(i)] = __float_as_int(x[2 * i + 1]);
  }
  meet();
  UNROLL for (int i = 0; i < BLOCK / 4 && GROUP == 0; i++) {
    const int at = shared.p.place(i), row = thread_row() + 8 * (i % 2);
    const auto exponent = [&](float score) { return shared.terms.exact_exponent(score, row, call.scores); };
    const float2 a = rebuild_from_product(x[2 * i], call.scores, {}, exponent);
    const float2 b = rebuild_from_product(x[2 * i + 1], call.scores, {}, exponent);
    const float delta = shared.terms.delta[row];
    const Pair ds = pack(score_gradient(a.y, __int_as_float(first[at]), delta), score_gradient(b.y, __int_as_float(second[at]), delta));
    first[at] = pack(a.x, b.x);
    second[at] = ds;
    row_sums[i % 2] += unpack(ds).x + unpack(ds).y;
  }
  publish_shared();
  meet();
}

template <int GROUP>
DEVICE void add_key_gradients(const SelectedBackward& call, Shared& shared, const Task& task, int block) {
  const Selection& from = call.selection;
  Offset rows[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int n = block * BLOCK + thread_row() + 8 * half;
    rows[half] = n < task.count ? (Offset)__ldg(task.keys + n) * (from.heads / from.group) + task.kv_head : -1;
  }
  NO_UNROLL for (int panel = GROUP; panel < PANELS; panel += 2) {
    float d[32];
    start_product<4>(d, shared.ds.by_rows(), shared.q.by_rows(panel), false);
    await_products<0>(d);
    if (JOINED) {
      UNROLL for (float& x : d) x *= call.scores.slope_factor * P_SCALE;
      pin(d);
      if (panel < VALUE_PANELS) start_product<4>(d, shared.p.by_rows(), shared.d_out.by_rows(panel), true);
      await_products<0>(d);
    }
    scatter<DIM>(call.dk, rows, panel, d, JOINED ? 1 / P_SCALE : call.scores.slope_factor);
  }
  NO_UNROLL for (int panel = 1 - GROUP; panel < VALUE_PANELS && !JOINED; panel += 2) {
    float d[32];
    start_product<4>(d, shared.p.by_rows(), shared.d_out.by_rows(panel), false);
    await_products<0>(d);
    scatter<VALUE_DIM>(call.dv, rows, panel, d, 1 / P_SCALE);
  }
}

template <int GROUP>
DEVICE void compute(const SelectedBackward& call, Shared& shared) {
  constexpr int OWN = (PANELS + GROUP) / 2;  // panels of dQ, from panel 1 - GROUP on
  NO_UNROLL for (unsigned own = blockIdx.x, number = 0, use = 0; own < call.selection.tasks(); own += gridDim.x) {
    const Task task = call.selection.task(own);
    meet();
    prepare(call, shared, task);
    float dq[OWN ? OWN : 1][32], row_sums[2] = {0, 0};
    for (auto& panel : dq) clear(panel);
    if (task.blocks()) {
      shared.q_gate.await_full(number);
      shared.d_out_gate.await_full(number);
    }
    NO_UNROLL for (int block = 0; block < task.blocks(); block++, use++) {
      differentiate<GROUP>(call, shared, task, block, use, row_sums);
      UNROLL for (int n = 0; n < OWN; n++)
        start_product<BLOCK / 16>(dq[n], shared.ds.by_columns(), shared.slots[use].by_rows(2 * n + 1 - GROUP), true);
      await_products<0>();
      for (auto& panel : dq) pin(panel);
      shared.gate.release_own(use);
      add_key_gradients<GROUP>(call, shared, task, block);
    }
    if (task.blocks()) {
      shared.q_gate.release(number);
      shared.d_out_gate.release(number++);
    }

    // dQ = dS (K - centre)
    UNROLL for (int half = 0; half < 2 && GROUP == 0; half++) {
      const float sum = quad_sum(row_sums[half]);
      if (lane_in_quad() == 0) shared.row_sums[thread_row() + 8 * half] = sum;
    }
    meet();
    UNROLL for (int n = 0; n < OWN; n++) {
      const int column = 64 * (2 * n + 1 - GROUP);
      UNROLL for (int i = 0; i < 32; i += 2) {
        const float2 centre = unpack(shared.centre[(column + column_of(i)) / 2 + lane_in_quad()]);
        const float sum = shared.row_sums[thread_row() + 8 * half_of(i)];
        dq[n][i] -= sum * centre.x, dq[n][i + 1] -= sum * centre.y;
      }
      UNROLL for (int half = 0; half < 2; half++) {
        const int row = thread_row() + 8 * half;
        Element* to = call.dq + call.selection.token_major(task, row) * DIM + column;
        store_half(to, row < task.heads ? DIM - column : 0, dq[n], half, call.scores.slope_factor);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) selected_backward(const __grid_constant__ SelectedBackward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.gate.init(256, 128);
    shared.q_gate.init(2, 128);
    shared.d_out_gate.init(2, 128);
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) {
    shrink_registers<56>();
    load(call, shared);
  } else {
    grow_registers<224>();
    if (group == 1) compute<0>(call, shared);
    else compute<1>(call, shared);
  }
  end_together();
}
