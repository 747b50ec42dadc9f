// The forward pass at value dims up to 512, and head dims up to 576.
//
// 64 rows of such an output fill the registers of two warpgroups, so warpgroups have different roles. One computes
// S = Q K' and its exponentials for BLOCK_KV keys at a time, and writes P to shared memory. Two add P V to their halves
// of O. In a fourth, warp 0 schedules, warp 1 loads Q and K, warp 2 loads V, and warp 3 writes the rows that no tile
// covers. A cluster of two blocks takes 128 queries, and each block loads half of K and V and multicasts it to both.
//
// With 128 keys a block, K and V share eight slots of shared memory, in the order K0 K1 V0 K2 V1 ..., which continues
// from one tile to the next. So P V of one block overlaps the exponentials of the next. Above head dim 512, Q needs a
// ninth panel, which leaves room for only 64 keys. K and V then have separate slots.
#include "forward.cuh"

constexpr int K_SLOTS = ceil_div(DIM, 64), V_SLOTS = BLOCK_KV / 16, HALF = round_up(VALUE_DIM, 128) / 2;
constexpr bool SHARE_SLOTS = BLOCK_KV == 128;
// ptxas limits each instruction to the 128 registers that a block of 512 threads starts with, so a product with 256
// columns is issued in two parts.
constexpr int PARTS = HALF == 256 ? 2 : 1;
constexpr int LENT = SERVING ? 8 : 0;  // registers, by the scoring warpgroup to the one that schedules

using KeySlot = Tile<BLOCK_KV, 64>;  // slot i: all keys, panel i
using ValueSlot = Tile<32, HALF>;    // slot i: run i / 2 of 32 keys, half i % 2 of the columns

template <bool SHARED>
struct Slots {
  union {
    KeySlot k;
    ValueSlot v;
  } slots[V_SLOTS];
  DEVICE KeySlot& k(int i) { return slots[i].k; }
  DEVICE ValueSlot& v(int i) { return slots[i].v; }
};

template <>
struct Slots<false> {
  KeySlot keys[K_SLOTS];
  ValueSlot values[V_SLOTS];
  DEVICE KeySlot& k(int i) { return keys[i]; }
  DEVICE ValueSlot& v(int i) { return values[i]; }
};

// Factors for the rows of O, which the scoring warpgroup passes on with each block of P.
struct Factors {
  float earlier[64];  // rescales what was summed before this block
  float final[64];    // normalises the output; only set with a tile's last block
};

struct Shared {
  Tile<64, 64> q[K_SLOTS];
  Slots<SHARE_SLOTS> slots;
  Ring<uint4[BLOCK_KV / 16][128], 2> p;  // in the layout of the registers
  Ring<Factors, 2> factors;
  Gate<1> k_gates[K_SLOTS], v_gates[V_SLOTS];
  Gate<2> p_gate;
  Queue<Work, 2> queue;
};

DEVICE int block_rank() { return blockIdx.x % 2; }

// Both blocks write to a slot, so both must learn that it is free.
DEVICE void release_slot(Gate<1>& gate) {
  if (threadIdx.x % 128 < 2) gate.empty[0].arrive_in_block(threadIdx.x % 2);
}

// A loader is one thread, or with SMALL_PAGES a warp, in which each lane copies one run of a slot's rows.
DEVICE bool leads() { return !SMALL_PAGES || lane() == 0; }

DEVICE int own_run(const Forward& call) {
#if SMALL_PAGES
  return lane() * call.run.value;
#else
  return 0;
#endif
}

// In the shared slots, block `use` of K follows `use - 1` blocks of V. Q needs no barriers of its own: a panel of it is
// free once the same panel of the previous K is.
DEVICE void load_keys(const Forward& call, Shared& shared) {
  call.q.prefetch_map();
  call.k.prefetch_map();
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) return;
    const auto q = call.queries(work);
    const auto keys = call.keys(call.k, work);
    const int own = BLOCK_KV / 2 * block_rank() + own_run(call);
    Walk<BLOCK_KV> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, use++, walk.next()) {
      if (left == 0 && block_rank() == 0 && leads()) shared.queue.ask();
      const bool with_q = left == work.blocks - 1;
      const Slice k = keys.around(walk.column() + own);
      NO_UNROLL for (int i = 0; i < K_SLOTS; i++) {
        Barrier& full = shared.k_gates[i].await_empty(use);
        if (leads()) full.expect(sizeof(KeySlot) + with_q * sizeof(shared.q[0]));
        if (with_q && leads()) shared.q[i].load(q, full, work.row + 64 * block_rank(), 64 * i);
        if (SHARE_SLOTS && use > 0) shared.v_gates[i].await_empty(use - 1);
        if (SMALL_PAGES) __syncwarp();
        if (own_run(call) < BLOCK_KV / 2) k.copy<true>(shared.slots.k(i).panels[0][own], full, walk.column() + own, 64 * i);
      }
    }
  }
}

// Block `use` of V follows block `use + 1` of K, if there is one.
DEVICE void load_values(const Forward& call, Shared& shared) {
  call.v.prefetch_map();
  for (unsigned number = 0, use = 0;; number++) {
    const Work work = shared.queue.take(number);
    if (work.blocks == 0) return;
    const auto values = call.keys(call.v, work);
    if (SHARE_SLOTS && use == 0) shared.k_gates[K_SLOTS - 1].await_empty(1);  // a wait cannot skip a phase
    Walk<BLOCK_KV> walk(call.schedule.lists, work);
    NO_UNROLL for (int left = work.blocks - 1; left >= 0; left--, use++, walk.next()) {
      const bool follows_k = SHARE_SLOTS && (left > 0 || shared.queue.get(number + 1).blocks > 0);
      NO_UNROLL for (int i = 0; i < V_SLOTS; i++) {
        const int own = own_run(call), row = walk.column() + i / 2 * 32 + own;
        const Slice v = values.around(row);
        Barrier& full = shared.v_gates[i].await_empty(use);
        if (leads()) full.expect(sizeof(ValueSlot));
        if (i < K_SLOTS && follows_k) shared.k_gates[i].await_empty(use + 2);
        if (SMALL_PAGES) __syncwarp();
        UNROLL for (int pair = 0; pair < HALF / 64; pair += 2) {
          const int panel = pair + block_rank();
          if (panel < HALF / 64 && own < 32) v.copy<true>(shared.slots.v(i).panels[panel][own], full, row, i % 2 * HALF + 64 * panel);
        }
      }
    }
  }
}

DEVICE void score(const Forward& call, Shared& shared) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    const int row = work.row + 64 * block_rank();
    const auto view = call.view(work, row);
    Walk<BLOCK_KV> walk(call.schedule.lists, work.column, blocks, work.list);
    OnlineSoftmax softmax;
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, use++, walk.next()) {
      // S = Q K', a panel of the head dim at a time
      float s[BLOCK_KV / 2];
      UNROLL for (int i = 0; i < K_SLOTS; i++) {
        shared.k_gates[i].await_full(use);
        start_product<4>(s, shared.q[i].by_columns(), shared.slots.k(i).by_columns(), i > 0);
        if (i > 0) {
          await_products<1>();
          release_slot(shared.k_gates[i - 1]);
        }
      }
      await_products<0>(s);
      release_slot(shared.k_gates[K_SLOTS - 1]);

      // The softmax
      const bool grew = call.weigh(s, softmax, work, view, row, walk) && left < blocks - 1;
      Pair p[BLOCK_KV / 4];
      pack(p, s);

      // Pass P and its factors to the other two warpgroups
      Barrier& full = shared.p_gate.await_empty(use);
      UNROLL for (int k = 0; k < BLOCK_KV / 16; k++)
        shared.p[use][k][threadIdx.x % 128] = {p[4 * k], p[4 * k + 1], p[4 * k + 2], p[4 * k + 3]};
      Factors& factors = shared.factors[use];
      const bool writes = lane() % 4 == 0;
      UNROLL for (int half = 0; half < 2; half++)
        if (writes) factors.earlier[thread_row() + 8 * half] = grew ? softmax.factor[half] : 1;
      if (left == 0) {
        call.finish(softmax, work, row);
        UNROLL for (int half = 0; half < 2; half++)
          if (writes) factors.final[thread_row() + 8 * half] = softmax.factor[half];
      }
      full.arrive();
    }
    shared.queue.release(number);
  }
}

DEVICE void accumulate(const Forward& call, Shared& shared, int half) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    float out[PARTS][HALF / PARTS / 2], factor[2];
    for (auto& part : out) clear(part);
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, use++) {
      // Rescale O if a row's maximum has grown
      shared.p_gate.await_full(use);
      const Factors& factors = shared.factors[use];
      factor[0] = factors.earlier[thread_row()];
      factor[1] = factors.earlier[thread_row() + 8];
      if (__any_sync(WARP, factor[0] != 1 || factor[1] != 1))
        for (auto& part : out) scale_rows(part, factor);
      for (auto& part : out) pin(part);

      // O += P V, 32 keys at a time
      UNROLL for (int run = 0; run < V_SLOTS / 2; run++) {
        const int i = 2 * run + half;
        const uint4 a = shared.p[use][2 * run][threadIdx.x % 128];
        const uint4 b = shared.p[use][2 * run + 1][threadIdx.x % 128];
        Pair p[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        shared.v_gates[i].await_full(use);
        UNROLL for (int part = 0; part < PARTS; part++)
          start_product(out[part], p, shared.slots.v(i).by_rows(2 * part), true);
        await_products<0>();
        release_slot(shared.v_gates[i]);
      }
      for (auto& part : out) pin(part);
      if (left == 0) {
        factor[0] = factors.final[thread_row()];
        factor[1] = factors.final[thread_row() + 8];
      }
      shared.p_gate.release_own(use);
    }
    const int row = work.row + 64 * block_rank();
    UNROLL for (int part = 0; part < PARTS; part++) call.store(out[part], factor, work, row, half * HALF + 128 * part);
    shared.queue.release(number);
  }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(512, 1)
    forward_wide(const __grid_constant__ Forward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    for (auto& gate : shared.k_gates) gate.init(2);
    for (auto& gate : shared.v_gates) gate.init(2);
    shared.p_gate.init(256, 128);
    shared.queue.init(384 + (SMALL_PAGES ? 64 : 2));
  }
  cluster_sync();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<32 + LENT>();
    if (warp == 3) call.fill_idle_rows(0, 1);
    else if (warp == 0 && block_rank() == 0) call.hand_out_tiles<128, BLOCK_KV>(shared.queue);
    else if (warp == 1 && (SMALL_PAGES || elected())) load_keys(call, shared);
    else if (warp == 2 && (SMALL_PAGES || elected())) load_values(call, shared);
    __syncwarp();
    cluster_sync();  // a block must not exit while the other may still signal its barriers
  } else {
    if (warp < 8) {
      grow_registers<144 - LENT>();
      score(call, shared);
    } else {
      grow_registers<168>();
      accumulate(call, shared, warp / 4 - 2);
    }
    cluster_sync();
  }
}
