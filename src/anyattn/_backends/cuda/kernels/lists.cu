// Turns the indices of `masks.selected` into lists of the keys that each query sees: in order, each once, and named by
// its row of k and v with their first two dims as one. A thread block makes one list, through a bitmap.
#include "expression.cuh"
#include "pages.cuh"

#if LONG_INDICES
using Index = Offset;
#else
using Index = int;
#endif

struct Indices {
  const Index* data;
  Offset batch_stride, head_stride, row_stride, step;
  const Offset *document_start, *document_length;  // [batch, rows], if keys are numbered within documents
};

struct MakeLists {
  Layout layout;
  Pages pages;  // without a table, it still has the shape of k
  Indices indices;
  int *keys, *counts;  // [head][query][width] and [head][query]
  int width, checked;
  Offset* report;
  Captured given;
};

constexpr int THREADS = 256, WORDS = 4096, WINDOW = 32 * WORDS;

struct Shared {
  unsigned bitmap[WORDS];
  int totals[THREADS / 32];
};

// The sum of x over the threads before this one, and over all.
DEVICE int2 sums_in_block(int x, Shared& shared) {
  const int within = running_sum(x);
  if (lane() == 31) shared.totals[threadIdx.x / 32] = within;
  __syncthreads();
  int2 sums = {within - x, 0};
  UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
    sums.x += warp < threadIdx.x / 32 ? shared.totals[warp] : 0;
    sums.y += shared.totals[warp];
  }
  return sums;
}

DEVICE int stored_row(const Pages& pages, const Tokens& keys, int column) {
  if (!pages.table) return keys.batch * pages.size.value + column;
  const int entry = pages.size.into(column);
  return (pages.page(keys.batch, entry) - entry) * pages.size.value + column;
}

extern "C" __global__ void __launch_bounds__(THREADS) lists(const __grid_constant__ MakeLists call) {
  Shared& shared = shared_memory<Shared>();
  const Layout& layout = call.layout;
  if (!call.checked) {
    const unsigned warps = min(gridDim.x, 256) * (THREADS / 32), warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (warp < warps) layout.check(32 * warp + lane(), 32 * warps, call.report);
    if (warp < warps && call.pages.table) call.pages.check(layout, warp, warps, call.report);
  }
  const int queries = layout.batches() * layout.q.size, head = blockIdx.x / queries, query = blockIdx.x % queries;
  const int batch = query / layout.q.size, token = query % layout.q.size, number = layout.owner_of_query(batch, token);
  const Sequence sequence = layout.sequence(number);
  const Indices& indices = call.indices;
  const Index* own = indices.data + batch * indices.batch_stride + head * indices.head_stride + token * indices.row_stride;
  const bool is_padding = unsigned(token - sequence.q_origin) >= layout.q.length(number);

  // Index 0 is this column of the band.
  const int origin = (indices.document_start ? indices.document_start[query] : sequence.kv_origin) - sequence.kv_start;
  const int length = indices.document_start ? indices.document_length[query] : layout.kv.length(number);
  const int row = token - sequence.q_start;
  const Range seen = unsigned(row) < sequence.band.rows ? sequence.band.seen(row, 1) : Range{};
  int* list = call.keys + (Offset)blockIdx.x * call.width;
  int count = 0, start = seen.start;
  NO_UNROLL do {
    const int size = min(WINDOW, seen.stop - start), each = ceil_div(size, 32 * THREADS);  // words for a thread
    for (int i = threadIdx.x; i < each * THREADS; i += THREADS) shared.bitmap[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int slot = threadIdx.x; slot < call.width && !is_padding; slot += THREADS) {
      const Index index = __ldg(own + slot * indices.step);
      if (index >= length) report_fault(call.report, number, Fault::INDEX);
      if (index < 0 || index >= length) continue;
      const unsigned bit = origin + index - start;
      if (bit < size && is_visible(call.given, sequence.variables(0, row, origin + index)))
        atomicOr(shared.bitmap + bit / 32, 1u << bit % 32);
    }
    __syncthreads();
    const int first = threadIdx.x * each;
    int found = 0;
    for (int i = first; i < first + each; i++) found += __popc(shared.bitmap[i]);
    const int2 sums = sums_in_block(found, shared);
    int* to = list + count + sums.x;
    for (int i = first; i < first + each; i++)
      for (unsigned bits = shared.bitmap[i]; bits; bits &= bits - 1)
        *to++ = stored_row(call.pages, layout.keys(sequence, 0), sequence.kv_start + start + 32 * i + __ffs(bits) - 1);
    count += sums.y;
    __syncthreads();
  } while ((start += WINDOW) < seen.stop);

  // The rest names rows that exist, and no row often.
  for (int slot = count + threadIdx.x; slot < call.width; slot += THREADS) list[slot] = slot % (call.pages.count * call.pages.size.value);
  if (threadIdx.x == 0) call.counts[blockIdx.x] = is_padding ? -1 : count;
}
