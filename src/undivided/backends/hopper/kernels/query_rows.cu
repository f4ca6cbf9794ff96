// The two passes over the queries that surround the backward kernels. Eight lanes share a row of one head.
//   before:  delta = sum(out * d_out) - d_lse, and zeros in the sum of dQ, if there is one
//   FINISH:  dQ = scale * its sum
#include "config.cuh"
#include "gradient_sum.cuh"

constexpr int LANES = 8;
constexpr int ROWS = THREADS / LANES;
constexpr int VECTOR = 8;  // elements in 16 bytes

// Packed by `_Backward.run_query_rows` in gradients.py.
struct Arguments {
  Rows out, d_out, dq;
  const float* d_lse;  // (batch, heads, seq_q), or null
  float* delta;        // likewise
  float* dq_sum;
  u32 seq_q, heads;
  float scale;
};

DEVICE float dot_pairs(u32 a, u32 b) { return unpack(a).x * unpack(b).x + unpack(a).y * unpack(b).y; }

DEVICE void prepare(const Arguments& arguments, Place at, int column, bool exists) {
  float total = 0;
  UNROLL for (int first = 0; first < DIM_V; first += LINE) {
    if (!exists || first + column >= arguments.out.dim) break;
    uint4 out = *reinterpret_cast<const uint4*>(arguments.out.at(at) + first + column);
    uint4 d_out = *reinterpret_cast<const uint4*>(arguments.d_out.at(at) + first + column);
    total += dot_pairs(out.x, d_out.x) + dot_pairs(out.y, d_out.y);
    total += dot_pairs(out.z, d_out.z) + dot_pairs(out.w, d_out.w);
  }
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
  if (!exists) return;
  i64 index = i64(at.batch * arguments.heads + at.head) * arguments.seq_q + at.row;
  if (column == 0) arguments.delta[index] = total - (arguments.d_lse ? arguments.d_lse[index] : 0);
  if (!arguments.dq_sum) return;
  UNROLL for (int panel = 0; panel < SUM_PANELS; ++panel) {
    auto* row = reinterpret_cast<float4*>(sum_row(arguments.dq_sum, arguments.heads, arguments.seq_q, at, panel));
    row[column / VECTOR] = row[column / VECTOR + LANES] = {0, 0, 0, 0};
  }
}

DEVICE void finish(const Arguments& arguments, Place at, int column) {
  float4 sums[SUM_PANELS][2];
  UNROLL for (int panel = 0; panel < SUM_PANELS; ++panel) {
    const float* row = sum_row(arguments.dq_sum, arguments.heads, arguments.seq_q, at, panel);
    UNROLL for (int i = 0; i < 2; ++i)
      sums[panel][i] = reinterpret_cast<const float4*>(row + swizzled_column(column, at.row))[i];
  }
  UNROLL for (int panel = 0; panel < SUM_PANELS; ++panel) {
    auto scaled = [&](float low, float high) { return pack(low * arguments.scale, high * arguments.scale); };
    auto [low, high] = sums[panel];
    u32 pairs[4] = {scaled(low.x, low.y), scaled(low.z, low.w), scaled(high.x, high.y), scaled(high.z, high.w)};
    store_if(panel * LINE + column < arguments.dq.dim, arguments.dq.at(at) + panel * LINE + column, pairs);
  }
}

// Neighbouring CTAs take the same rows of neighbouring heads.
extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  u32 tiles = ceil_div<u32>(arguments.seq_q, ROWS);
  u32 tile = blockIdx.x / arguments.heads;
  Place at = {int(tile % tiles * ROWS + threadIdx.x / LANES), int(blockIdx.x % arguments.heads), int(tile / tiles)};
  int column = threadIdx.x % LANES * VECTOR;
  bool exists = at.row < arguments.seq_q;
  await_previous_kernel();
  if (!FINISH) prepare(arguments, at, column, exists);
  else if (exists) finish(arguments, at, column);
}
