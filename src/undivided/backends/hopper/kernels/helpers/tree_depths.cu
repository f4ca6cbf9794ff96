// Counts the depth of each node of a tree (see tree.cuh). SLICES CTAs share a sequence, and a warp takes a row.
#include "config.cuh"
#include "common/tree.cuh"

constexpr int WARPS = THREADS / WARP;

struct Arguments { FIELDS(TreeDepthsArguments) };

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  const Batch& batch = arguments.batch;
  await_previous_kernel();
  Sequence sequence(batch, blockIdx.x / SLICES);
  for (int row = blockIdx.x % SLICES * WARPS + threadIdx.x / WARP; row < sequence.q_length; row += SLICES * WARPS) {
    Place node = {sequence.queries.first + row, 0, sequence.batch};
    int seen = 0;
    for (int entry = lane_index(); entry < sequence.q_length; entry += WARP)
      seen += arguments.tree.sees(node, entry, true);
    seen = __reduce_add_sync(ALL_LANES, seen);
    if (lane_index() == 0) arguments.tree.depths[i64(node.batch) * batch.seq_q + node.row] = seen - 1;
  }
}
