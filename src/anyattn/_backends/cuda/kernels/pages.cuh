// A paged cache: the batch rows of k and v are pages, and a table names those of each sequence.
#pragma once
#include "folded.cuh"

struct Pages {
  const int* table;  // [sequences, width]
  int width, count;  // `count` pages exist
  Divisor size;

  DEVICE unsigned page(int sequence, int entry) const {
    return min(unsigned(__ldg(table + (Offset)sequence * width + entry)), unsigned(count - 1));
  }

  // `first` is the head's first row in page 0.
  template <class Stored>
  DEVICE const Stored* row(const StridedOf<Stored>& cache, const Stored* first, int sequence, int token) const {
    const int entry = size.into(token);
    return first + page(sequence, entry) * cache.batch_stride + (token - entry * size.value) * cache.token_stride;
  }

  // As `Layout::check`, by whole warps.
  DEVICE void check(const Layout& layout, int warp, int warps, Offset* report) const {
    NO_UNROLL for (int number = warp; number < layout.count; number += warps) {
      const Range keys = layout.kv.extent(number);
      if (keys.start == keys.stop || !layout.kv.fits(number)) continue;
      NO_UNROLL for (int entry = size.into(keys.start) + lane(); entry <= size.into(keys.stop - 1); entry += 32)
        if (unsigned(table[(Offset)number * width + entry]) >= count) report_fault(report, number, Fault::PAGE);
    }
  }
};
