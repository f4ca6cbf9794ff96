// Plans a mask for tiles of queries and for tiles of keys.
//   CLASSIFY:  a CTA classifies 32 x 32 cells, a warp for each cell of keys
//   SORT:      a CTA orders one plan's tiles of one head by how many cells they visit
// Where a head has no more cells than that, its CTA does both, for both plans. Otherwise they are two launches.
#include "config.cuh"
#include "common/mask.cuh"

static_assert(THREADS == WARP * WARP);

struct Arguments { FIELDS(MaskPlanArguments) };

// Pairs beyond the tensors' ends count neither towards "any" nor against "all".
DEVICE void classify(const Arguments& arguments) {
  __shared__ uint2 of_keys[WARP];
  int warp = threadIdx.x / WARP;
  u32 key_word = blockIdx.x % arguments.by_queries.words;
  u32 rest = blockIdx.x / arguments.by_queries.words;
  u32 query_word = rest % arguments.by_keys.words;
  int head = rest / arguments.by_keys.words % arguments.heads;
  int batch = rest / arguments.by_keys.words / arguments.heads;

  int key_cell = key_word * WARP + warp;
  int keys[2] = {key_cell * CELL + lane_index(), key_cell * CELL + WARP + lane_index()};
  int cells = min(ceil_div(arguments.seq_q, CELL) - int(query_word) * WARP, WARP);
  if (key_cell * CELL >= arguments.seq_k) cells = 0;
  u32 any = 0, gaps = 0;
  if (MASK_KEY_BLOCK % CELL == 0 && arguments.mask.has_alike_keys()) {
    // One key is enough, so each lane takes a cell of queries, and the loop below has none left.
    int first_query = (query_word * WARP + lane_index()) * CELL;
    int first_key[1] = {key_cell * CELL};
    u32 visible[1][2];
    arguments.mask.read(visible, batch, head, first_key, first_query, arguments.seq_q, arguments.seq_k);
    UNROLL for (int i = 0; i < 2; ++i) {
      u32 real = int(lane_index()) < cells ? low_bits(arguments.seq_q - first_query - i * 32) : 0;
      any |= u32((visible[0][i] & real) != 0) << lane_index();
      gaps |= u32((~visible[0][i] & real) != 0) << lane_index();
    }
    cells = 0;
  }
  _Pragma("unroll 4") for (int cell = 0; cell < cells; ++cell) {
    int first_query = (query_word * WARP + cell) * CELL;
    u32 visible[2][2];
    arguments.mask.read(visible, batch, head, keys, first_query, arguments.seq_q, arguments.seq_k);
    UNROLL for (int i = 0; i < 4; ++i) {
      u32 real = keys[i / 2] < arguments.seq_k ? low_bits(arguments.seq_q - first_query - i % 2 * 32) : 0;
      any |= u32((visible[i / 2][i % 2] & real) != 0) << cell;
      gaps |= u32((~visible[i / 2][i % 2] & real) != 0) << cell;
    }
  }
  uint2 word = {__reduce_or_sync(ALL_LANES, any), ~__reduce_or_sync(ALL_LANES, gaps)};
  if (lane_index() == 0) {
    of_keys[warp] = word;
    arguments.by_keys.cells.of(batch, head)[i64(key_cell) * arguments.by_keys.words + query_word] = word;
  }
  __syncthreads();
  word = of_keys[lane_index()];
  word = {__ballot_sync(ALL_LANES, word.x >> warp & 1), __ballot_sync(ALL_LANES, word.y >> warp & 1)};
  i64 query_cell = query_word * WARP + warp;
  if (lane_index() == 0)
    arguments.by_queries.cells.of(batch, head)[query_cell * arguments.by_queries.words + key_word] = word;
}

// Ties are broken as if the mask were causal, since the call may add that.
DEVICE void sort(const Arguments& arguments, u32 batch_and_head, bool by_keys) {
  int head = batch_and_head % arguments.heads;
  int batch = batch_and_head / arguments.heads;
  const MaskPlan& plan = by_keys ? arguments.by_keys : arguments.by_queries;
  int* order = plan.order.of(batch, head);
  int* costs = order + plan.tiles;
  for (int tile = threadIdx.x / WARP; tile < plan.tiles; tile += WARP) {
    int cost = 0;
    for (int i = lane_index(); i < plan.words; i += WARP) cost += __popc(plan.word(batch, head, tile, i).x);
    costs[tile] = __reduce_add_sync(ALL_LANES, cost);
  }
  __syncthreads();
  for (int tile = threadIdx.x; tile < plan.tiles; tile += THREADS) {
    int cost = costs[tile];
    int rank = 0;
    for (int other = 0; other < plan.tiles; ++other)
      rank += costs[other] < cost || (costs[other] == cost && (by_keys ? other > tile : other < tile));
    order[rank] = tile;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments arguments) {
  await_previous_kernel();
  if (CLASSIFY) classify(arguments);
  if (CLASSIFY && SORT) {
    __syncthreads();
    sort(arguments, blockIdx.x, false);
    sort(arguments, blockIdx.x, true);
  } else if (SORT) {
    sort(arguments, blockIdx.x / 2, blockIdx.x % 2);
  }
}
