// Turns the sum that bias_gradient.cuh leaves into a contiguous gradient in the bias's type. A thread takes an element.
#include "config.cuh"
#include "common/matrix.cuh"

struct Arguments { FIELDS(BiasTotalArguments) };

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, line = index / arguments.seq_k;
  int key = index % arguments.seq_k, query = line % arguments.seq_q;
  i64 strip = line / arguments.seq_q * ceil_div(arguments.seq_q, WARP_ROWS) + query / WARP_ROWS;
  i64 half_square = strip * 2 * ceil_div(arguments.seq_k, WARP_ROWS) + key / 8;
  int lane = query % 8 * 4 + key % 8 / 2;
  await_previous_kernel();
  if (index >= arguments.elements) return;
  float x = __ldcg(arguments.sum + (half_square * WARP + lane) * 4 + element_at(query / 8 % 2, key % 2));
  if (BIAS_BITS == 32) static_cast<float*>(arguments.gradient)[index] = x;
  else static_cast<Element*>(arguments.gradient)[index] = round_pair(x, 0);
}
