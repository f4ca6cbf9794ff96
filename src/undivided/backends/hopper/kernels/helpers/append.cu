// Writes new tokens of K and V into their caches, and the lengths after that. A CTA takes one token.
#include "config.cuh"
#include "helpers/append.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ AppendArguments arguments) {
  int sequence = blockIdx.x / arguments.new_tokens;
  int token = blockIdx.x % arguments.new_tokens;
  await_previous_kernel();
  append_token(arguments, sequence, token, load_piece);
}
