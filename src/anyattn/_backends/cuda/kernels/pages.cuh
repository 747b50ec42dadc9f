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

  // As `Layout::check`, by whole warps. Several share a sequence, since the kernel's own work may wait for them.
  DEVICE void check(const Layout& layout, int warp, int warps, Offset* report) const {
    const int sharers = max(1, warps / layout.count);
    NO_UNROLL for (int task = warp; task < layout.count * sharers; task += warps) {
      const int number = task / sharers;
      const Range keys = layout.kv.extent(number);
      if (keys.start == keys.stop || !layout.kv.fits(number)) continue;
      const int first = size.into(keys.start) + task % sharers * 32 + lane(), last = size.into(keys.stop - 1);
      bool missing = false;
      _Pragma("unroll 4") for (int entry = first; entry <= last; entry += 32 * sharers)
        missing |= unsigned(table[(Offset)number * width + entry]) >= count;
      if (missing) report_fault(report, number, Fault::PAGE);
    }
  }
};
