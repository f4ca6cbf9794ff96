// Adds up dK and dV where several tiles had the same keys, and other heads or queries. Each wrote a head of its own.
// A thread takes 16 bytes of the result.
#include "config.cuh"
#include "common/ptx.cuh"

struct PartialSums { FIELDS(PartialSums) };
struct Arguments { FIELDS(SumPartsArguments) };

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  bool is_dv = index >= arguments.dk.vectors;
  const PartialSums& sums = is_dv ? arguments.dv : arguments.dk;
  if (is_dv) index -= arguments.dk.vectors;
  const uint4* first = sums.parts + index / sums.run * sums.run * arguments.parts + index % sums.run;
  await_previous_kernel();
  if (index >= sums.vectors) return;

  float2 totals[4] = {};
  _Pragma("unroll 4") for (int part = 0; part < arguments.parts; ++part) {
    uint4 vector = first[part * sums.run];
    u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL for (int i = 0; i < 4; ++i) {
      float2 pair = widen_pair(pairs[i]);
      totals[i] = {totals[i].x + pair.x, totals[i].y + pair.y};
    }
  }
  auto rounded = [&](int i) { return round_pair(totals[i].x, totals[i].y); };
  sums.total[index] = {rounded(0), rounded(1), rounded(2), rounded(3)};
}
