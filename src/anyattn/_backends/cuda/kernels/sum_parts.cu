// Sums the float32 parts of dK and dV, always in one order: see `KeyGradients`. A thread takes four columns.
#include "store.cuh"

struct SumParts {
  KeyGradients to;
  Offset rows;  // of dK
};

template <int WIDTH>
DEVICE void sum(const Target<WIDTH>& whole, const Target<WIDTH, float>& parts, int count, Offset run) {
  const float4* from = reinterpret_cast<const float4*>(parts.data) + run + run / (WIDTH / 4) * (count - 1) * (WIDTH / 4);
  float total[4] = {};
  _Pragma("unroll 4") for (int part = 0; part < count; part++) {
    const float4 x = from[part * (WIDTH / 4)];
    total[0] += x.x, total[1] += x.y, total[2] += x.z, total[3] += x.w;
  }
  reinterpret_cast<Elements<4>*>(whole.data)[run] = Elements<4>::of(total);
}

extern "C" __global__ void __launch_bounds__(256) sum_parts(const __grid_constant__ SumParts call) {
  const Offset run = blockIdx.x * 256ll + threadIdx.x;
  if (run < call.rows * (DIM / 4)) sum(call.to.dk, call.to.dk_parts, call.to.parts, run);
  if (run < call.rows * (VALUE_DIM / 4)) sum(call.to.dv, call.to.dv_parts, call.to.parts, run);
}
