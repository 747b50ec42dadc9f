// The backward pass at head dims from 136 to 192, with values of up to 128: see backward.cuh. It takes masks, but no
// other options.
//
// dK and dV take 160 registers, which leaves room for one more accumulator and a half. So dP' starts only when P' has
// been rounded, and dS' is computed from that. A warpgroup computes its half panel of dQ' with S', and its whole one
// with dK. Its exponentials overlap only the other warpgroup's products.
#include "backward.cuh"

static_assert(QuerySums::PANELS == 3 && BLOCK_Q == 64 && !(DROPOUT || GRADIENTS || CURVED));

DEVICE void compute(const Backward& call, Shared& shared, int group) {
  for (unsigned number = 0, use = 0;; number++) {
    const Work& work = shared.queue.get(number);
    const int blocks = uniform(work.blocks);
    if (blocks == 0) return;
    Cursor cursor(call, work, blocks, group);

    float dk[round_up(DIM, 16) / 2], dv[round_up(VALUE_DIM, 16) / 2];
    float s[BLOCK_Q / 2], half_dq[BLOCK_Q / 4], remainders[4], dq[BLOCK_Q / 2];
    Pair p[BLOCK_Q / 4], ds[BLOCK_Q / 4];
    const auto query = [](int i) { return thread_column() + column_of(i); };
    const auto start_scores = [&] {
      forget(s);
      shared.q_gate.await_full(use);
      start_product<ceil_div(DIM, 16)>(s, shared.k.by_columns(64 * group), shared.q[use].by_columns(), false);
    };
    const auto find_p = [&] {
      const Place<true> at = cursor.place();
      const QueryTerms<BLOCK_Q>& terms = shared.terms[use];
      call.scores.change(s, at);
      cursor.mask(s, at);
      shared.d_out_gate.await_full(use);
      if (terms.any_huge()) rebuild(p, s, [&](int i) { return terms.exact_exponent(s[i], query(i), call.scores); });
      else rebuild(p, s, [&](int i) { return fmaf(s[i], call.scores.unit_log2, -terms.offset[query(i)]); });
      cursor.next();
    };
    // Computes dV, and dS' in registers and in shared memory.
    const auto find_ds = [&](bool frees_v) {
      UNROLL for (int i = 0; i < BLOCK_Q / 2; i++) s[i] = -shared.terms[use].delta[query(i)];
      pin(s);
      start_product<ceil_div(VALUE_DIM, 16)>(s, shared.v.by_columns(64 * group), shared.d_out[use].by_columns(), true);
      start_product(dv, p, shared.d_out[use].by_rows(), true);
      shared.ds_gate.await_empty(use);
      await_products<0>(s, dv);
      pin(p);
      shared.d_out_gate.release_own(use);
      if (frees_v) shared.v_gate.release(number);
      UNROLL for (int i = 0; i < BLOCK_Q / 4; i++)
        ds[i] = pack(score_gradient(unpack(p[i]).x, s[2 * i]), score_gradient(unpack(p[i]).y, s[2 * i + 1]));
      shared.ds[use].write(ds, 64 * group);
    };
    const auto start_dk = [&] {
      start_product(dk, ds, shared.q[use].by_rows(), true);
      publish_shared();
      shared.ds_gate.full[use % 2].arrive_as_warp();
    };
    const auto end_dk = [&] {
      await_products<0>(dk);
      pin(ds);
      shared.q_gate.release(use);
    };
    // The remainders lie where other threads put a whole share, so the warpgroup meets between the two.
    const auto await_room = [&](unsigned share) {
      shared.share_gates[group].await_empty(share);
      sync_warpgroup();
    };
    // The share of the last panel, and the remainders of the warpgroup's own keys, as their product with ones.
    const auto start_half_dq = [&](unsigned use) {
      shared.ds_gate.await_full(use);
      forget(half_dq), forget(remainders);
      start_product<BLOCK_KV / 16>(half_dq, shared.k.by_rows(2), shared.ds[use].by_rows(share_of(group, 1).start), false);
      start_product<4>(remainders, shared.ds[use].by_rows(0, 64 * group), Operand<false, false, 0, 0, 0>(shared.centre), false);
    };
    const auto end_half_dq = [&](unsigned use) {
      await_room(2 * use);
      await_products<0>(half_dq, remainders);
      if (lane_in_quad() < 2) shared.remainders(group)[thread_row() + 8 * lane_in_quad()] = lane_in_quad() ? remainders[2] : remainders[0];
      hand_over(shared, group, half_dq, 1);
    };
    const auto start_dq = [&](unsigned use) {
      forget(dq);
      start_product<BLOCK_KV / 16>(dq, shared.k.by_rows(group), shared.ds[use].by_rows(), false);
    };
    const auto end_dq = [&](unsigned use) {
      shared.ds_gate.release(use);
      await_room(2 * use + 1);
      hand_over(shared, group, dq);
    };

    // The first block of queries, which has no earlier dQ' to compute
    const unsigned last_use = use + blocks * call.to.heads - 1;
    clear(dk);
    clear(dv);
    shared.k_gate.await_full(number);
    start_scores();
    await_products<0>(s);
    find_p();
    shared.v_gate.await_full(number);
    find_ds(use == last_use);
    start_dk();
    end_dk();

    // Each later block, with dQ' of the one before
    NO_UNROLL while (use++ != last_use) {
      start_scores();
      start_half_dq(use - 1);
      await_products<0>(s);
      end_half_dq(use - 1);
      find_p();
      find_ds(use == last_use);
      start_dq(use - 1);
      start_dk();
      await_products<1>(dq);
      end_dq(use - 1);
      end_dk();
    }

    // The last dQ', and the stores of dV and dK
    const Tokens keys = work.sequence.keys(work.head);
    shared.queue.release(number);
    start_half_dq(last_use);
    start_dq(last_use);
    end_half_dq(last_use);
    await_products<0>(dq);
    shared.k_gate.release_own(number);
    call.to.store(call.to.dv, call.to.dv_parts, dv, call.scores.gain() / P_SCALE, call.layout.kv, keys, cursor.row);
    end_dq(last_use);
    call.to.store(call.to.dk, call.to.dk_parts, dk, call.scores.slope_factor, call.layout.kv, keys, cursor.row);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) backward_wide(const __grid_constant__ Backward call) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < 8) shared.centre[threadIdx.x] = {pack(1, 1), pack(1, 1), pack(1, 1), pack(1, 1)};
  publish_shared();
  run(call, shared, [&](int group) { compute(call, shared, group); });
}
