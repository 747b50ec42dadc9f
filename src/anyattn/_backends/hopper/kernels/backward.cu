// The backward pass at head dims up to 128: see backward.cuh.
//
// A 64 x 64 product with both operands in shared memory uses all of its bandwidth, and other loads and stores wait
// until the product ends. So the per-query terms are read before S' starts, dS' is written while dV runs, and a share
// is written while dK runs.
#include "backward.cuh"

constexpr bool AT_ONCE = DROPOUT || GRADIENTS > 0 || LONG_SCORE;  // see rebuild.cuh

// Writes K - centre to shared memory. A thread takes 16 bytes of every sixteenth row: the swizzle puts those in the
// same columns, so it needs only 16 bytes of the centre.
DEVICE void centre_keys(const Backward& call, Shared& shared, int group) {
  const int thread = threadIdx.x % 128, panel = share_of(group).panel, run = 8 * panel + (thread ^ thread / 8) % 8;
  const uint4 c = call.centres.data ? shared.centre[run] : uint4{};
  const uint4* from = reinterpret_cast<const uint4*>(shared.k.panels[panel]) + thread;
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
    Cursor cursor(call, work, blocks, group);

    float dk[round_up(DIM, 16) / 2], dv[round_up(VALUE_DIM, 16) / 2];
    float dp[BLOCK_Q / 2], offsets[BLOCK_Q / 4], dq[share_of(0).queries / 2];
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
      const Place<true> at = cursor.place();
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      const auto exponent = [&](float score, int i) { return terms.exact_exponent(score, query(i), call.scores); };
      const auto mask = [&] { return cursor.mask(s, at); };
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
      cursor.next();
    };
    const auto start_dk = [&] { start_product(dk, ds, shared.q[use].by_rows(), true); };
    const auto publish_ds = [&] {
      publish_shared();
      shared.ds_gate.full[use % 2].arrive_as_warp();
    };
    const auto start_dq = [&](unsigned use) {
      shared.ds_gate.await_full(use);
      forget(dq);
      start_product<BLOCK_KV / 16>(dq, shared.centred[group].by_rows(), shared.ds[use].by_rows(share_of(group).start), false);
    };
    const auto end_dq = [&](unsigned use) {
      shared.ds_gate.release(use);
      hand_over(shared, group, dq);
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
      end_dq(use - 1);
      await_products<0>(dk);
      pin(ds);
      shared.q_gate.release(use);
    }

    // The last dQ', and the stores of dV and dK
    const Tokens keys = work.sequence.keys(work.head);
    shared.queue.release(number);
    start_dq(last_use);
    if (last_use == first_use) shared.k_gate.release_own(number);
    call.to.store(call.to.dv, call.to.dv_parts, dv, call.scores.gain() / P_SCALE, call.layout.kv, keys, cursor.row);
    shared.share_gates[group].await_empty(last_use);
    await_products<0>(dq);
    end_dq(last_use);
    call.to.store(call.to.dk, call.to.dk_parts, dk, call.scores.slope_factor, call.layout.kv, keys, cursor.row);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared>();
  run(call, shared, [&](int group) { compute(call, shared, group); });
}
