// The parameters of the two forward kernels, and what both do with them: find a tile, load it, weigh its scores and
// write its results. There are two kinds, with the same functions. `row` is where a warpgroup's rows start.
#pragma once
#if SERVING
#include "forward_serving.cuh"
using Forward = Serving;
#else
#include "forward_plain.cuh"
#endif
