// Copies the statistics of a block of queries to shared memory.
#pragma once
#include "rebuild.cuh"
#include "tiles.cuh"

// Run by a whole warp. Each lane arrives at the barrier once its copies have landed.
template <int QUERIES>
DEVICE void load_terms(QueryTerms<QUERIES>& terms, const Statistics& from, const SideLayout& side, Barrier& barrier,
                       const Tokens& queries, int row) {
  const Offset first = side.head_major(queries.batch, queries.start, queries.head);
  NO_UNROLL for (int i = lane(); i < QUERIES; i += 32) {
    const Offset at = first + min(row + i, queries.length - 1);
    const auto copy = [&](float* to, const float* array) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                   ::"r"(shared_address(to + i)), "l"(array + at), "r"(row + i < queries.length ? 4 : 0) : "memory");
    };
    copy(terms.shift, from.shift);
    copy(terms.log_sum, from.log_sum);
    copy(terms.offset, from.offset);
    copy(terms.delta, from.delta);
  }
  barrier.arrive_after_copies();
}
