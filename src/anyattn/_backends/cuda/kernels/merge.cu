// Joins the shares of shares.cuh. One or more thread blocks take a query, and a warp a slice of a head at a time.
//
// What counts is how often a warp waits for its loads. So the more parts a row has, the narrower are its slices.
#include "results.cuh"
#include "shares.cuh"

struct Merge {
  Layout layout;
  Shares shares;
  Results results;
};

constexpr int WARPS = 4;
constexpr int RUN = 16;  // loads that a lane has under way

// The weights of a row's parts, of which there are at most MOST. The lanes take turns at them.
template <int MOST>
struct Weights {
  float own[ceil_div(MOST, 32)];  // negative for a part without an output
  float2 statistics;              // of the row

  DEVICE Weights(const float2* parts, int count) {
    float2 found[ceil_div(MOST, 32)];
    float shift = -INFINITY, sum = 0;
    UNROLL for (int n = 0; n < MOST; n += 32) found[n / 32] = n + lane() < count ? parts[n + lane()] : float2{0, -INFINITY};
    UNROLL for (const float2& part : found) shift = part.y == -INFINITY ? shift : fmaxf(shift, part.x);
    shift = warp_max(shift);
    UNROLL for (int i = 0; i < ceil_div(MOST, 32); i++) sum += own[i] = found[i].y == -INFINITY ? 0 : __expf(found[i].x - shift + found[i].y);
    sum = warp_sum(sum);
    const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
    UNROLL for (int i = 0; i < ceil_div(MOST, 32); i++) own[i] = found[i].y == -INFINITY ? -1 : own[i] * inverse;
    statistics = {sum == 0 ? 0 : shift, __logf(sum)};
  }

  // Of part `first + own_part`, where `first` is a constant and the sum stays within its 32.
  DEVICE float of(int first, int own_part) const { return __shfl_sync(WARP, own[first / 32], first % 32 + own_part); }
};

// Joins `count` parts, from the first on, into WIDTH columns of a row. It returns the row's statistics.
template <int MOST, int WIDTH>
DEVICE float2 join(const Merge& call, int first, int count, Offset row, int column) {
  // So many lanes share a part, with so many loads each. A warp reads WAYS parts side by side, DEPTH times in a run.
  constexpr int LANES = WIDTH < 128 ? WIDTH / 4 : 32, LOADS = WIDTH / 4 / LANES, WAYS = 32 / LANES;
  constexpr int DEPTH = RUN / LOADS < MOST ? RUN / LOADS : MOST;
  const Weights<MOST> weights(call.shares.statistics + first, count);
  const int way = lane() / LANES;
  column += 4 * (lane() % LANES);
  const float* outputs = call.shares.outputs + (Offset)(first + way) * VALUE_DIM + column;
  float4 sums[LOADS] = {};
  UNROLL for (int start = 0; start < MOST; start += DEPTH * WAYS) {
    if (start >= count) break;
    float w[DEPTH];
    float4 x[DEPTH][LOADS];
    UNROLL for (int n = 0; n < DEPTH; n++) {
      w[n] = weights.of(start + n * WAYS, way);
      UNROLL for (int i = 0; i < LOADS; i++) {
        const float* from = outputs + (start + n * WAYS) * VALUE_DIM + 128 * i;
        x[n][i] = w[n] < 0 || column + 128 * i >= VALUE_DIM ? float4{} : *reinterpret_cast<const float4*>(from);
      }
    }
    UNROLL for (int n = 0; n < DEPTH; n++)
      UNROLL for (int i = 0; i < LOADS; i++) {
        const float4 a = x[n][i], b = sums[i];
        sums[i] = {fmaf(w[n], a.x, b.x), fmaf(w[n], a.y, b.y), fmaf(w[n], a.z, b.z), fmaf(w[n], a.w, b.w)};
      }
  }
  UNROLL for (int i = 0; i < LOADS; i++) {
    const auto total = [](float x) {
      UNROLL for (int distance = LANES; distance < 32; distance *= 2) x += __shfl_xor_sync(WARP, x, distance);
      return x;
    };
    const float4 out = {total(sums[i].x), total(sums[i].y), total(sums[i].z), total(sums[i].w)};
    if (way > 0 || column + 128 * i >= VALUE_DIM) continue;
    Element* to = call.results.out.data + row * VALUE_DIM + column + 128 * i;
    if (FLOAT32) *reinterpret_cast<float4*>(to) = out;
    else *reinterpret_cast<uint2*>(to) = {pack(out.x, out.y), pack(out.z, out.w)};
  }
  return weights.statistics;
}

struct Query {
  int batch, token;
  int first, count;  // the parts of its first head. Those of the others follow
};

template <int MOST, int WIDTH>
DEVICE void join_heads(const Merge& call, const Query& query, int warp, int warps) {
  constexpr int SLICES = ceil_div(VALUE_DIM, WIDTH);
  const SideLayout& q = call.layout.q;
  NO_UNROLL for (int n = warp; n < q.heads * SLICES; n += warps) {
    const int head = n / SLICES, column = n % SLICES * WIDTH, first = query.first + head * query.count;
    const float2 statistics = join<MOST, WIDTH>(call, first, query.count, q.token_major(query.batch, query.token, head), column);
    if (column == 0 && lane() == 0) call.results.write(q.head_major(query.batch, query.token, head), statistics);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) merge(const __grid_constant__ Merge call) {
  const Layout& layout = call.layout;
  const int heads = layout.q.heads, blocks = gridDim.x / (layout.batches() * layout.q.size);  // for each query
  const int place = blockIdx.x / blocks, batch = place / layout.q.size, token = place % layout.q.size;
  const Sequence sequence = layout.sequence(layout.owner_of_query(batch, token));
  if (unsigned(token - sequence.q_start) >= sequence.band.rows) return;
  const int2 parts = call.shares.parts[(Offset)place * heads];
  const Query query = {batch, token, parts.x, parts.y};
  if (query.count < 2 || query.first < 0 || (Offset)heads * query.count > call.shares.room - query.first) return;
  const int warp = blockIdx.x % blocks * WARPS + threadIdx.x / 32, warps = blocks * WARPS;
  if (query.count <= 4) join_heads<4, round_up(VALUE_DIM, 128)>(call, query, warp, warps);
  else if (query.count <= 16) join_heads<16, 128>(call, query, warp, warps);
  else join_heads<256, 32>(call, query, warp, warps);
}
