// A map of the mask, apart from its band. survey.cu makes it, and kernels choose their tiles from it.
//
// Each sequence's band is cut into square cells, with a byte for each. A cell has 64 x 64 scores, or more if the map
// would not fit its share of the scratch cap. A tile of any shape has the flags of all the cells that it touches.
#pragma once
#include "sequences.cuh"

constexpr unsigned SOME_SHOWN = 1, SOME_HIDDEN = 2;  // a cell outside the band has neither

struct Cells {
  unsigned char* flags;  // [head][slot of `size` queries][width]
  Offset head_step;
  int size, width;
  int heads, by_sequence;  // all heads share a map if `heads` is 1, and all sequences unless `by_sequence`

  // Those of one sequence, for some query heads.
  struct Part {
    const unsigned char* flags;
    Offset head_step;
    int shift, width, heads, rows, columns;

    // Of the tile with so many queries and keys from this row and column on.
    DEVICE unsigned under(int row, int queries, int column, int keys) const {
      const int last_row = min(row + queries, rows) - 1 >> shift, last_column = min(column + keys, columns) - 1 >> shift;
      unsigned found = 0;
      NO_UNROLL for (int head = 0; head < heads; head++)
        NO_UNROLL for (int i = row >> shift; i <= last_row; i++) {
          // Up to three cells at once, so that their loads overlap.
          const unsigned char* line = flags + head * head_step + (Offset)i * width;
          NO_UNROLL for (int j = column >> shift; j <= last_column; j += 3)
            found |= __ldg(line + j) | __ldg(line + min(j + 1, last_column)) | __ldg(line + min(j + 2, last_column));
        }
      return found;
    }
  };

  DEVICE Part of(const Layout& layout, const Sequence& sequence, int first_head, int count) const {
    const Offset first = (Offset)(by_sequence ? layout.first_slot(sequence.number, size) : 0) * width;
    return {flags + first + (heads > 1 ? first_head * head_step : 0), head_step, __ffs(size) - 1, width,
            heads > 1 ? count : 1, sequence.band.rows, sequence.band.columns};
  }
};
