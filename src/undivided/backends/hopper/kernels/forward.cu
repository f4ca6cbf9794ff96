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
// output for TMA; with one, the output goes from registers to global memory.
//
// Barriers: `full` ends a phase when a buffer is loaded, `free` when all its readers are done with it.
#include "config.cuh"
#include "masking.cuh"
#include "schedule.cuh"
#include "softmax.cuh"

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

struct Tile {
  int blocks;
  FullBlocks full;
  Band band;
  Place queries, keys;  // of the first of each
  int rows;             // to write, from the first query to the end of its sequence's padding
};

template <int COLUMNS> using Block = Matrix<BLOCK_K, COLUMNS>;
using Queries = Matrix<GROUP_ROWS, (STAGED && DIM_V > DIM ? DIM_V : DIM)>;

struct Shared {
  Queries q[Q_BUFFERS][GROUPS];
  Block<DIM> k[STAGES];
  Block<DIM_V> v[STAGES];
  Barrier q_full[Q_BUFFERS][GROUPS], q_free[Q_BUFFERS][GROUPS];
  Barrier k_full[STAGES], k_free[STAGES];
  Barrier v_full[STAGES], v_free[STAGES];
  Barrier v_landed;  // a block of V that is still to be cleaned
  Board<Tile> board;

  DEVICE void init() {
    constexpr int WARPS = WARPGROUP / WARP;
    UNROLL for (int i = 0; i < Q_BUFFERS * GROUPS; ++i) {
      q_full[i / GROUPS][i % GROUPS].init(1);
      q_free[i / GROUPS][i % GROUPS].init(WARPS);
    }
    UNROLL for (int i = 0; i < STAGES; ++i) {
      k_full[i].init(1);
      v_full[i].init(1);
      k_free[i].init(GROUPS * WARPS);
      v_free[i].init(GROUPS * WARPS);
    }
    v_landed.init(1);
    board.init();
    fence_shared_for_async();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(STAGES + 4 <= Board<Tile>::SLOTS, "the output's store lags the planner by up to STAGES + 4 tiles");

// ---- Producers

// A tile that sees no key gets one hidden block beyond the tensor's end, which costs no memory traffic.
DEVICE void plan(Tile& tile, const Batch& batch, Job job) {
  Sequence sequence(batch, job.sequence);
  int row = job.rank * BLOCK_Q;
  int rows = min(sequence.q_length - row, BLOCK_Q);
  int first = max(sequence.k_start, row + sequence.lower);
  int end = min(sequence.k_length, row + rows - 1 + sequence.upper);
  bool empty = rows <= 0 || end <= first;
  Band band = {row + sequence.lower - first, row + sequence.upper - first, 0, empty ? 0 : sequence.k_length - first, rows};
  tile.blocks = empty ? 1 : ceil_div(end - first, BLOCK_K);
  tile.full = full_blocks<BLOCK_K>(band, rows);
  tile.band = band;
  tile.queries = {sequence.queries.first + row, job.head, sequence.batch};
  tile.keys = {empty ? batch.seq_k : sequence.keys.first + first, int(u32(job.head) / batch.group), sequence.batch};
  tile.rows = sequence.queries.count - row;
}

DEVICE Place rows_below(Place place, int rows) { return {place.row + rows, place.head, place.batch}; }

template <class Buffer> DEVICE void load_block(Buffer& buffer, const TensorMap& map, Place at, Barrier& landed) {
  if (!elected()) return;
  landed.arrive_expecting(sizeof(Buffer));
  buffer.load(map, at, landed);
}

DEVICE void stream_keys(const Arguments& arguments, Shared& shared) {
  constexpr int NOTICE = TUNE & 4 ? 4 : 2;  // blocks of work that hide the planning of the next tile and the load of its queries
  Ring<STAGES> ring;
  for (u32 index = 0;; ++index) {
    const Tile& tile = shared.board.await(index);
    int blocks = uniform(tile.blocks);
    if (!blocks) return;
    ROLLED for (int block = blocks - 1; block >= 0; --block, ring.advance()) {
      if (block == min(blocks - 1, NOTICE)) shared.board.wanted.arrive();
      Place at = rows_below(tile.keys, block * BLOCK_K);
      shared.k_free[ring.slot].wait(ring.phase - 1);
      load_block(shared.k[ring.slot], arguments.k, at, shared.k_full[ring.slot]);
    }
  }
}

DEVICE void stream_values(const Arguments& arguments, Shared& shared) {
  Ring<STAGES> ring;
  u32 cleaned = 0;
  for (u32 index = 0;; ++index) {
    const Tile& tile = shared.board.await(index);
    int blocks = uniform(tile.blocks);
    if (!blocks) return;
    ROLLED for (int block = blocks - 1; block >= 0; --block, ring.advance()) {
      Place at = rows_below(tile.keys, block * BLOCK_K);
      int rows = tile.band.end - block * BLOCK_K;
      bool dirty = uniform(rows < BLOCK_K && at.row + rows < arguments.batch.seq_k);
      shared.v_free[ring.slot].wait(ring.phase - 1);
      load_block(shared.v[ring.slot], arguments.v, at, dirty ? shared.v_landed : shared.v_full[ring.slot]);
      if (dirty) {
        shared.v_landed.wait(cleaned++);
        shared.v[ring.slot].zero_rows_from(rows);
        shared.v_full[ring.slot].arrive();
      }
    }
  }
}

// TMA would write over the next packed sequence.
DEVICE bool is_staged(const Tile& tile, int group) {
  return STAGED && (!PACKED || tile.rows >= (group + 1) * GROUP_ROWS);
}

DEVICE void store_staged(const Arguments& arguments, Shared& shared, u32 index) {
  const Tile& tile = shared.board[index];
  ROLLED for (int group = 0; group < GROUPS; ++group) {
    shared.q_free[index % Q_BUFFERS][group].wait(index / Q_BUFFERS);
    if (is_staged(tile, group) && elected())
      shared.q[index % Q_BUFFERS][group].store<DIM_V>(arguments.out_map, rows_below(tile.queries, group * GROUP_ROWS));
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
    if (!STAGED && index > 0 && elected()) {
      ROLLED for (int row = 0; row < BLOCK_Q; row += GROUP_ROWS) prefetch_rows<DIM>(arguments.q, rows_below(tile.queries, row));
    }
    ROLLED for (int group = 0; group < GROUPS; ++group) {
      Barrier& full = shared.q_full[index % Q_BUFFERS][group];
      if (!STAGED) shared.q_free[0][group].wait(index - 1);
      if (elected()) {
        full.arrive_expecting(Queries::BYTES<DIM>);
        shared.q[index % Q_BUFFERS][group].load<DIM>(arguments.q, rows_below(tile.queries, group * GROUP_ROWS), full);
      }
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
        if (TUNE & 1) await_keys_dummy();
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
        if (TUNE & 2) await_keys_dummy();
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
    shared.q_full[index % Q_BUFFERS][group].wait(index / Q_BUFFERS);
    return true;
  }

  // Named barrier 0 is __syncthreads.
  DEVICE void await_turn() { if (TURNS) named_sync(1 + group, 2 * WARPGROUP); }
  DEVICE void pass_turn() { if (TURNS) named_arrive(1 + (group + 1) % GROUPS, 2 * WARPGROUP); }
  DEVICE void await_keys() { shared.k_full[k_ring.slot].wait(k_ring.phase); }

  DEVICE void await_keys_dummy() { shared.v_full[v_ring.slot].wait(v_ring.phase); }
  DEVICE void start_scores() { start_dot_rows<DIM>(scores, shared.q[index % Q_BUFFERS][group], shared.k[k_ring.slot]); }

  DEVICE void start_output(bool add) {
    shared.v_full[v_ring.slot].wait(v_ring.phase);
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
    shared.k_free[k_ring.slot].arrive();
    k_ring.advance();
    if (!STAGED) shared.q_free[0][group].arrive(block == 0);
    arguments.scale.prescale(scores);
    if (!full.has(block)) hide(scores, shared.board[index].band, group * GROUP_ROWS, block * BLOCK_K, -INFINITY);
  }

  DEVICE void finish_output() {
    mma_wait<0>(output);
    shared.v_free[v_ring.slot].arrive();
    v_ring.advance();
  }

  DEVICE void rescale_output() {
    UNROLL for (int i = 0; i < DIM_V / 2; ++i) output[i] *= softmax.factor[half_of(i)];
  }

  DEVICE void write_statistics(const Tile& tile, int row, float top, float sum, bool blind) const {
    const Batch& batch = arguments.batch;
    i64 at = i64(tile.queries.batch * batch.heads + tile.queries.head) * batch.seq_q + tile.queries.row + row;
    Reference reference(top, arguments.scale.softmax);
    float rest = reference.offset + __log2f(sum);
    float lse = fmaf(reference.base, PRESCALE ? 1 : arguments.scale.given, rest * LN_2);
    bool writes = (lane_index() % 4 < 2) & (row < tile.rows);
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
      blind[half] = (sum[half] == 0) | (row >= tile.band.rows);
      inverse[half] = blind[half] ? 0 : __fdividef(1, sum[half]);
    }
    if (arguments.lse) {
      // Of the four lanes that share two rows, the first two write one each.
      bool second = lane_index() % 2;
      write_statistics(tile, group * GROUP_ROWS + fragment_row(second), second ? totals.top[1] : totals.top[0],
                       second ? sum[1] : sum[0], second ? blind[1] : blind[0]);
    }
    if (__any_sync(ALL_LANES, blind[0] || blind[1])) {
      UNROLL for (int i = 0; i < DIM_V / 2; ++i) output[i] = blind[half_of(i)] ? 0 : output[i];
    }
    auto pair = [&](int i) { return pack(output[2 * i] * inverse[i % 2], output[2 * i + 1] * inverse[i % 2]); };
    int first = group * GROUP_ROWS;
    if (PACKED ? uniform(is_staged(tile, group)) : STAGED) shared.q[finished % Q_BUFFERS][group].write<DIM_V>(pair);
    else arguments.out.write<DIM_V>(pair, rows_below(tile.queries, first), tile.rows - first);
    if (STAGED) shared.q_free[finished % Q_BUFFERS][group].arrive();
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
    if (warp == 0) {
      // Every other access to global memory follows from a posted tile.
      await_previous_kernel();
      Tickets<BLOCK_Q, false> tickets(arguments.batch, arguments.schedule, arguments.batch.heads, true);
      shared.board.fill(tickets, [&](Tile& tile, Job job) { plan(tile, arguments.batch, job); });
    }
    if (warp == 1) stream_keys(arguments, shared);
    if (warp == 2) stream_values(arguments, shared);
    if (warp == 3) stream_queries(arguments, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp / 4 - 1).run();
  }
}
