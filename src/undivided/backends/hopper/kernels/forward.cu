// Attention forward. One persistent CTA per SM takes tiles of BLOCK_Q queries and streams their blocks of BLOCK_K
// keys.
//
// Warps
//   0    plans tiles              2    streams V, and zeroes its rows outside the sequence
//   1    streams K, and leads     3    loads Q, then either streams the bias or stores the staged output
//   4... warpgroups of 64 queries each, which take turns at the tensor cores. A tile's last PV is issued with the
//        next tile's first QK, so nothing drains in between.
//
// Shared memory: STAGES blocks each of K and V, BIAS_STAGES of the bias, and Q_BUFFERS tiles of Q. With two of those,
// a spent one stages the output for TMA; with one, the output goes from registers to global memory. Every kind of
// buffer has a Pipe of barriers.
#include "config.cuh"
#include "planner.cuh"
#include "scorer.cuh"
#include "softmax.cuh"

constexpr int GROUPS = BLOCK_Q / GROUP_ROWS;
constexpr bool STAGED = Q_BUFFERS == 2;
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160;
static_assert(!(STAGED && BIAS_BITS), "warp 3 cannot wait for both");

// Packed by `forward` in outputs.py.
struct Arguments {
  TensorMap q, k, v, out_map;
  Rows out;
  float* lse;     // (batch, heads, seq_q), or null
  float2* stats;  // likewise: each row's base and shift (see statistics.cuh)
  Call call;
};
static_assert(sizeof(Arguments) - sizeof(Call) == 576);

struct Shared {
  Matrix<GROUP_ROWS, (STAGED && DIM_V > DIM ? DIM_V : DIM)> q[Q_BUFFERS][GROUPS];
  Matrix<BLOCK_K, DIM> k[STAGES];
  Matrix<BLOCK_K, DIM_V> v[STAGES];
  BiasBlocks<GROUPS, BLOCK_K, false> bias;
  Pipe<Q_BUFFERS> q_pipe[GROUPS];
  Pipe<STAGES> k_pipe, v_pipe;
  Pipe<BIAS_STAGES> bias_pipe[GROUPS];
  Barrier v_landed;  // for V's CleanLoader
  Board board;

  DEVICE void init() {
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      q_pipe[group].init(1, 1);
      if (BIAS_BITS) bias_pipe[group].init(1, 1);
    }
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

// Keys outside the sequence need no cleaning: their scores are replaced.
DEVICE void stream_keys(const Arguments& arguments, Shared& shared) {
  stream_blocks<BLOCK_K, STAGES>(shared.board, 1, true, [&](Streamed rows, Ring<STAGES> ring) {
    shared.k_pipe.await_free(ring);
    shared.k[ring.slot].load(arguments.k, rows.at, shared.k_pipe.full[ring.slot]);
  });
}

DEVICE void stream_values(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.v_landed, arguments.call.batch.seq_k};
  stream_blocks<BLOCK_K, STAGES>(shared.board, 1, false, [&](Streamed rows, Ring<STAGES> ring) {
    shared.v_pipe.await_free(ring);
    loader.load(shared.v[ring.slot], arguments.v, rows.at, rows.first, rows.end, shared.v_pipe.full[ring.slot]);
  });
}

// TMA would write over the next packed sequence.
DEVICE bool is_staged(const Tile& tile, int group) {
  return STAGED && (!PACKED || tile.rows_to_write >= (group + 1) * GROUP_ROWS);
}

DEVICE void store_staged(const Arguments& arguments, Shared& shared, u32 count) {
  const Tile& tile = shared.board.tiles[count];
  ROLLED for (int group = 0; group < GROUPS; ++group) {
    shared.q_pipe[group].await_free(QueryRing::at(count + Q_BUFFERS));
    Place at = tile.rows.below(group * GROUP_ROWS);
    if (is_staged(tile, group)) shared.q[count % Q_BUFFERS][group].store<DIM_V>(arguments.out_map, at);
    __syncwarp();
  }
  await_stores_read();
}

DEVICE void stream_queries(const Arguments& arguments, Shared& shared) {
  BiasLoader<GROUPS, BLOCK_K, false> bias;
  for (u32 count = 0;; ++count) {
    if (STAGED && count >= 2) store_staged(arguments, shared, count - 2);
    const Tile& tile = shared.board.tiles.await(count);
    if (!uniform(tile.blocks)) {
      if (STAGED && count >= 1) store_staged(arguments, shared, count - 1);
      return;
    }
    if (!STAGED && count > 0) prefetch_rows<BLOCK_Q, DIM>(arguments.q, tile.rows);
    auto ring = QueryRing::at(count);
    ROLLED for (int group = 0; group < GROUPS; ++group) {
      shared.q_pipe[group].await_free(ring);
      Place at = tile.rows.below(group * GROUP_ROWS);
      shared.q[ring.slot][group].load<DIM>(arguments.q, at, shared.q_pipe[group].full[ring.slot]);
    }
    bias.load(arguments.call, shared, tile, 1);
  }
}

// ---- Consumers

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int group)
      : arguments(arguments), shared(shared), group(group), turns{group}, scorer(arguments.call, shared, group) {}

  DEVICE void run() {
    const float exponent = arguments.call.scoring.exponent;
    if (!open_tile()) return;
    turns.open();
    shared.k_pipe.await_full(k_ring);
    start_scores();
    finish_scores<0>(blocks - 1);
    softmax.begin(scores, exponent);
    keep_weights();
    while (blocks) {
      ROLLED for (int left = blocks - 2; left >= 0; --left) {
        start_both(left < blocks - 2);
        finish_scores<1>(left);
        bool moved = softmax.weigh(scores, exponent);
        finish_output();
        keep_weights();
        if (moved) rescale_output();
      }
      const Totals totals = softmax.totals;
      const bool has_output = blocks > 1;
      ++count;
      if (open_tile()) {
        start_both(has_output);
        finish_scores<1>(blocks - 1);
        softmax.begin(scores, exponent);
        finish_output();
        keep_weights();
      } else {
        start_output(has_output);
        finish_output();
      }
      write_output(count - 1, totals);
    }
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  const int group;
  const Turns<GROUPS> turns;
  Scorer<BLOCK_K, false, Shared> scorer;
  u32 count = 0;  // of the tile whose scores are computed
  int blocks;
  Ring<STAGES> k_ring, v_ring;
  Softmax softmax;
  float scores[BLOCK_K / 2];
  u32 weights[BLOCK_K / 4];
  float output[DIM_V / 2];

  DEVICE bool open_tile() {
    blocks = scorer.open(count);
    if (blocks) shared.q_pipe[group].await_full(QueryRing::at(count));
    return blocks;
  }

  DEVICE void start_scores() { start_dot_rows<DIM>(scores, shared.q[count % Q_BUFFERS][group], shared.k[k_ring.slot]); }

  DEVICE void start_output(bool add) {
    shared.v_pipe.await_full(v_ring);
    start_product(output, weights, shared.v[v_ring.slot], add);
  }

  // The scores of one block, and the previous block's share of the output.
  DEVICE void start_both(bool add) {
    shared.k_pipe.await_full(k_ring);
    turns.await();
    start_scores();
    start_output(add);
    turns.pass();
  }

  template <int PENDING> DEVICE void finish_scores(int left) {
    scorer.prepare(left);
    scorer.advance();
    mma_wait<PENDING>(scores);
    shared.k_pipe.release(k_ring);
    k_ring.advance();
    if (!STAGED) shared.q_pipe[group].release(QueryRing::at(count), left == 0);
    scorer.cap(scores);
    scorer.finish(scores);
  }

  DEVICE void finish_output() {
    mma_wait<0>(output);
    shared.v_pipe.release(v_ring);
    v_ring.advance();
  }

  DEVICE void keep_weights() {
    if (DROPOUT) scorer.dropout().for_each([&](int i, bool kept) { scores[i] = kept ? scores[i] : 0; });
    pack_all(weights, scores);
  }

  DEVICE void rescale_output() {
    UNROLL for (int i = 0; i < DIM_V / 2; ++i) output[i] *= softmax.factor[half_of(i)];
  }

  // Of the four lanes that share two rows, the first two write one each.
  DEVICE void write_statistics(const Tile& tile, const RowResult (&results)[2]) const {
    bool second = lane_index() % 2;
    RowResult result = second ? results[1] : results[0];
    int row = group * GROUP_ROWS + fragment_row(second);
    i64 at = arguments.call.batch.query_index(tile.rows.below(row));
    bool writes = (lane_index() % 4 < 2) & (row < tile.rows_to_write);
    store_if(writes, arguments.lse + at, result.lse);
    store_if(writes && arguments.stats, &arguments.stats[at].x, result.base);
    store_if(writes && arguments.stats, &arguments.stats[at].y, result.shift);
  }

  DEVICE void write_output(u32 finished, const Totals& totals) {
    const Tile& tile = shared.board.tiles[finished];
    int first = group * GROUP_ROWS;
    RowResult results[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      bool is_padding = !tile.band.has_row(first + fragment_row(half));
      results[half] = totals.result(half, is_padding, arguments.call.scoring, tile.rows.head);
    }
    if (arguments.lse) write_statistics(tile, results);
    zero_rows_if(output, {results[0].blind, results[1].blind});
    auto pair = [&](int i) {
      return pack(output[2 * i] * results[i % 2].factor, output[2 * i + 1] * results[i % 2].factor);
    };
    if (PACKED ? uniform(is_staged(tile, group)) : STAGED) shared.q[finished % Q_BUFFERS][group].write<DIM_V>(pair);
    else arguments.out.write<DIM_V>(pair, tile.rows.below(first), tile.rows_to_write - first);
    if (STAGED) shared.q_pipe[group].release(QueryRing::at(finished));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments arguments) {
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
    if (warp == 0) Planner<BLOCK_Q, BLOCK_K, false>(arguments.call, shared.board).run();
    if (warp == 1) stream_keys(arguments, shared);
    if (warp == 2) stream_values(arguments, shared);
    if (warp == 3) stream_queries(arguments, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
