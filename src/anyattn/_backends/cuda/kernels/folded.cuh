// Tiles that several query heads of one KV head share. Row r is then head r % fold of token r / fold, so a short
// sequence fills a tile better, and the heads read their keys once.
#pragma once
#include "fragment.cuh"
#include "sequences.cuh"

// A positive number that is known only at run time, with what divides by it quickly.
struct Divisor {
  int value, multiplier, shift;

  DEVICE int into(int n) const { return quotient(n, multiplier, shift); }
};

// Where a thread's two rows of scores lie.
struct Strip {
  const Sequence& sequence;
  const int& heads;  // they are the heads from `heads * fold` on
  const Divisor& fold;
  int row, column;

  DEVICE int token(int half) const { return fold.into(row + 8 * half); }
  DEVICE int head(int half) const { return (heads - token(half)) * fold.value + row + 8 * half; }

  DEVICE Variables<int> operator[](int i) const {
    return sequence.variables(head(half_of(i)), token(half_of(i)), column + thread_column() + column_of(i));
  }
};
