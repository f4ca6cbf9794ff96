// Attention forward. One persistent CTA per SM takes tiles of BLOCK_Q queries and streams their blocks of BLOCK_K
// keys, last block first.
//
// Warps
//   0    plans tiles                      2    streams V, and zeroes its rows beyond a length
//   1    streams K, and asks for tiles    3    loads Q and stores the staged output
//   4... warpgroups of 64 queries each. They take turns at the tensor cores, so that one's softmax hides under
//        another's products. A tile's last PV is issued with the next tile's first QK: nothing drains in between.
//
// Shared memory: STAGES blocks each of K and V, and Q_BUFFERS tiles of Q. With two of those, a spent one stages the
// output for TMA; with one, the output goes from registers to global memory. Each has a Pipe of barriers.
#include "config.cuh"
#include "softmax.cuh"
#include "tiles.cuh"

constexpr int GROUPS = BLOCK_Q / GROUP_ROWS;
constexpr bool STAGED = Q_BUFFERS == 2;
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160;

// Packed by `forward` in passes.py.
struct Arguments {
  TensorMap q, k, v, out_map;
  Rows out;
  float* lse;     // (batch, heads, seq_q), or null
  float2* stats;  // likewise: each row's base, and its offset plus the log2 of its sum
  Batch batch;
  Scale scale;
  Schedule schedule;
};

struct Shared {
  Matrix<GROUP_ROWS, (STAGED && DIM_V > DIM ? DIM_V : DIM)> q[Q_BUFFERS][GROUPS];
  Matrix<BLOCK_K, DIM> k[STAGES];
  Matrix<BLOCK_K, DIM_V> v[STAGES];
  Pipe<Q_BUFFERS> q_pipe[GROUPS];
  Pipe<STAGES> k_pipe, v_pipe;
  Barrier v_landed;  // for V's CleanLoader
  Board<Tile> board;

  DEVICE void init() {
    for (auto& pipe : q_pipe) pipe.init(1, 1);
    k_pipe.init(1, GROUPS);
    v_pipe.init(1, GROUPS);
    v_landed.init(1);
    board.init();
    fence_shared_for_async();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using QueryRing = Ring<Q_BUFFERS>;

// ---- Producers

DEVICE void plan_tiles(const Arguments& arguments, Shared& shared) {
  Tickets<BLOCK_Q, false> tickets(arguments.batch, arguments.schedule, arguments.batch.heads);
  shared.board.fill(tickets, [&](Tile& tile, Job job) {
    plan<BLOCK_Q, BLOCK_K, false>(tile, arguments.batch, job);
  });
}

// Keys beyond a length need no cleaning: their scores are replaced.
DEVICE void stream_keys(const Arguments& arguments, Shared& shared) {
  for_each_block<BLOCK_K, STAGES>(shared.board, true, 1, [&](Place at, int, Ring<STAGES> ring) {
    shared.k_pipe.await_free(ring);
    shared.k[ring.slot].load(arguments.k, at, shared.k_pipe.full[ring.slot]);
  });
}

DEVICE void stream_values(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.v_landed};
  for_each_block<BLOCK_K, STAGES>(shared.board, false, 1, [&](Place at, int rows, Ring<STAGES> ring) {
    shared.v_pipe.await_free(ring);
    loader.load(shared.v[ring.slot], arguments.v, at, shared.v_pipe.full[ring.slot], 0, rows, arguments.batch.seq_k);
  });
}

// TMA would write over the next packed sequence.
DEVICE bool is_staged(const Tile& tile, int group) {
  return STAGED && (!PACKED || tile.rows_to_write >= (group + 1) * GROUP_ROWS);
}

DEVICE void store_staged(const Arguments& arguments, Shared& shared, u32 index) {
  const Tile& tile = shared.board[index];
  ROLLED for (int group = 0; group < GROUPS; ++group) {
    shared.q_pipe[group].await_free(QueryRing::at(index + Q_BUFFERS));
    Place at = tile.rows.below(group * GROUP_ROWS);
    if (is_staged(tile, group)) shared.q[index % Q_BUFFERS][group].store<DIM_V>(arguments.out_map, at);
    __syncwarp();
  }
  await_stores_read();
}

DEVICE void stream_queries(const Arguments& arguments, Shared& shared) {
  for (u32 index = 0;; ++index) {
    if (STAGED && index >= 2) store_staged(arguments, shared, index - 2);
    const Tile& tile = shared.board.await(index);
    if (!uniform(tile.blocks)) {
      if (STAGED && index >= 1) store_staged(arguments, shared, index - 1);
      return;
    }
    if (!STAGED && index > 0) prefetch_rows<BLOCK_Q, DIM>(arguments.q, tile.rows);
    auto ring = QueryRing::at(index);
    ROLLED for (int group = 0; group < GROUPS; ++group) {
      shared.q_pipe[group].await_free(ring);
      Place at = tile.rows.below(group * GROUP_ROWS);
      shared.q[ring.slot][group].load<DIM>(arguments.q, at, shared.q_pipe[group].full[ring.slot]);
    }
  }
}

// ---- Consumers

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int group)
      : arguments(arguments), shared(shared), group(group) {}

  DEVICE void run() {
    const float scale = arguments.scale.softmax;
    if (!open_tile()) return;
    if (group == GROUPS - 1) pass_turn();
    await_keys();
    start_scores();
    finish_scores<0>(blocks - 1);
    softmax.begin(scores, scale);
    pack_all(weights, scores);
    while (blocks) {
      ROLLED for (int block = blocks - 2; block >= 0; --block) {
        start_both(block < blocks - 2);
        finish_scores<1>(block);
        bool moved = softmax.weigh(scores, scale);
        finish_output();
        pack_all(weights, scores);
        if (moved) rescale_output();
      }
      const Totals totals = softmax.totals;
      const bool has_output = blocks > 1;
      ++index;
      if (open_tile()) {
        start_both(has_output);
        finish_scores<1>(blocks - 1);
        softmax.begin(scores, scale);
        finish_output();
        pack_all(weights, scores);
      } else {
        start_output(has_output);
        finish_output();
      }
      write_output(index - 1, totals);
    }
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const int group;
  u32 index = 0;  // of the tile whose scores are computed
  int blocks;
  FullBlocks full;
  Ring<STAGES> k_ring, v_ring;
  Softmax softmax;
  float scores[BLOCK_K / 2];
  u32 weights[BLOCK_K / 4];
  float output[DIM_V / 2];

  DEVICE bool open_tile() {
    const Tile& tile = shared.board.await(index);
    blocks = uniform(tile.blocks);
    if (!blocks) return false;
    full = {uniform(tile.full.first), uniform(tile.full.count)};
    shared.q_pipe[group].await_full(QueryRing::at(index));
    return true;
  }

  // Named barrier 0 is __syncthreads.
  DEVICE void await_turn() { named_sync(1 + group, 2 * WARPGROUP); }
  DEVICE void pass_turn() { named_arrive(1 + (group + 1) % GROUPS, 2 * WARPGROUP); }
  DEVICE void await_keys() { shared.k_pipe.await_full(k_ring); }

  DEVICE void start_scores() { start_dot_rows<DIM>(scores, shared.q[index % Q_BUFFERS][group], shared.k[k_ring.slot]); }

  DEVICE void start_output(bool add) {
    shared.v_pipe.await_full(v_ring);
    start_product(output, weights, shared.v[v_ring.slot], add);
  }

  // The scores of one block, and the previous block's share of the output.
  DEVICE void start_both(bool add) {
    await_keys();
    await_turn();
    start_scores();
    start_output(add);
    pass_turn();
  }

  template <int PENDING> DEVICE void finish_scores(int block) {
    mma_wait<PENDING>(scores);
    shared.k_pipe.release(k_ring);
    k_ring.advance();
    if (!STAGED) shared.q_pipe[group].release(QueryRing::at(index), block == 0);
    arguments.scale.prescale(scores);
    if (!full.has(block)) hide(scores, shared.board[index].band, group * GROUP_ROWS, block * BLOCK_K, -INFINITY);
  }

  DEVICE void finish_output() {
    mma_wait<0>(output);
    shared.v_pipe.release(v_ring);
    v_ring.advance();
  }

  DEVICE void rescale_output() {
    UNROLL for (int i = 0; i < DIM_V / 2; ++i) output[i] *= softmax.factor[half_of(i)];
  }

  DEVICE void write_statistics(const Tile& tile, int row, float top, float sum, bool blind) const {
    i64 at = arguments.batch.query_index(tile.rows.below(row));
    Reference reference(top, arguments.scale.softmax);
    float rest = reference.offset + __log2f(sum);
    float lse = fmaf(reference.base, PRESCALE ? 1 : arguments.scale.given, rest * LN_2);
    bool writes = (lane_index() % 4 < 2) & (row < tile.rows_to_write);
    store_if(writes, arguments.lse + at, blind ? -INFINITY : lse);
    store_if(writes && arguments.stats, &arguments.stats[at].x, blind ? 0 : reference.base);
    store_if(writes && arguments.stats, &arguments.stats[at].y, blind ? INFINITY : rest);
  }

  DEVICE void write_output(u32 finished, const Totals& totals) {
    const Tile& tile = shared.board[finished];
    float sum[2], inverse[2];
    bool blind[2];  // the row is padding or saw no key
    UNROLL for (int half = 0; half < 2; ++half) {
      int row = group * GROUP_ROWS + fragment_row(half);
      sum[half] = quad_sum(totals.sum[half]);
      blind[half] = (sum[half] == 0) | (row >= tile.band.end_row);
      inverse[half] = blind[half] ? 0 : __fdividef(1, sum[half]);
    }
    if (arguments.lse) {
      // Of the four lanes that share two rows, the first two write one each.
      bool second = lane_index() % 2;
      write_statistics(tile, group * GROUP_ROWS + fragment_row(second), second ? totals.top[1] : totals.top[0],
                       second ? sum[1] : sum[0], second ? blind[1] : blind[0]);
    }
    zero_rows_if(output, blind);
    auto pair = [&](int i) { return pack(output[2 * i] * inverse[i % 2], output[2 * i + 1] * inverse[i % 2]); };
    int first = group * GROUP_ROWS;
    if (PACKED ? uniform(is_staged(tile, group)) : STAGED) shared.q[finished % Q_BUFFERS][group].write<DIM_V>(pair);
    else arguments.out.write<DIM_V>(pair, tile.rows.below(first), tile.rows_to_write - first);
    if (STAGED) shared.q_pipe[group].release(QueryRing::at(finished));
  }
};

extern "C" __global__ void __launch_bounds__(WARPGROUP * (1 + GROUPS), 1)
KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  int warp = uniform(threadIdx.x / WARP);
  if (warp == 0 && elected()) shared.init();
  if (warp == 1 && elected()) {
    prefetch_map(arguments.q);
    prefetch_map(arguments.k);
    prefetch_map(arguments.v);
  }
  __syncthreads();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) plan_tiles(arguments, shared);
    if (warp == 1) stream_keys(arguments, shared);
    if (warp == 2) stream_values(arguments, shared);
    if (warp == 3) stream_queries(arguments, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
