// A paged cache: the batch rows of k and v are pages, and a table names those of each sequence.
#pragma once
#include "folded.cuh"

struct Pages {
  const int* table;  // [sequences, width]
  int width, count;  // `count` pages exist
  Divisor size;

  // Not by `__ldg`, which ptxas would delay past barriers until its value is needed.
  DEVICE int listed(int sequence, int entry) const { return table[(Offset)sequence * width + entry]; }
  DEVICE unsigned existing(int listed) const { return min(unsigned(listed), unsigned(count - 1)); }
  DEVICE unsigned page(int sequence, int entry) const { return existing(listed(sequence, entry)); }

  // Of a token, for which the table has `listed`. `first` is the head's first row in page 0.
  template <class Stored>
  DEVICE const Stored* row(const StridedOf<Stored>& cache, const Stored* first, int token, int listed) const {
    return first + existing(listed) * cache.batch_stride + (token - size.into(token) * size.value) * cache.token_stride;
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
