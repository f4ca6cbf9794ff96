// Attention backward. One persistent CTA per SM keeps a tile of 128 rows of two tensors, X and X2, and streams blocks
// of BLOCK rows of the other two, Y and Y2. The same loop runs both ways round:
//
//              X  X2   Y  Y2    P = exp(X Y^T - LSE)    dS = P (X2 Y2^T - delta)
//   BY_KEYS    K  V    Q  dO    WANT_DX: dK += dS Y     WANT_DV: dV += P Y2      FUSED: dQ += dS^T X, in global memory
//   otherwise  Q  dO   K  V     WANT_DX: dQ += dS Y
//
// A FUSED kernel does everything in five products, but adds to dQ in no fixed order. The others write each gradient
// once, so two or three of them in a row are deterministic, and hold larger heads in their registers.
//
// Warps
//   0    plans tiles                                       2    streams Y2
//   1    streams Y with its statistics; asks for tiles     3    loads X and X2
//   4... two warpgroups of 64 rows each. One's exponentials hide under the other's products. They meet only in dQ,
//        which needs the dS of both, and is therefore computed a step late.
//
// Shared memory: X_BUFFERS tiles of X and one of X2; STAGES blocks each of Y and Y2; the queries' statistics; if
// FUSED, two blocks of dS and a staging buffer for each warp's dQ. Every kind of buffer has a Pipe of barriers.
#include "config.cuh"
#include "gradient_sum.cuh"
#include "statistics.cuh"
#include "tiles.cuh"

constexpr int GROUPS = 2;
constexpr int TILE_ROWS = GROUPS * GROUP_ROWS;
constexpr bool TIGHT = WANT_DX && WANT_DV && DIM + DIM_V > 192;
constexpr int PRODUCER_REGISTERS = TIGHT ? 24 : 40;
constexpr int CONSUMER_REGISTERS = TIGHT ? 240 : 232;
static_assert(!FUSED || BLOCK * SUM_PANELS == TILE_ROWS, "each warpgroup takes 64 x 64 of a block's dQ");

// Packed by `_launch_backward` in passes.py.
struct Arguments {
  TensorMap x, x2, y, y2;
  Rows dx, dv;
  SavedStatistics statistics;
  float* dq_sum;
  i64 heads_per_tile;  // query heads whose gradients one tile of keys sums
  Batch batch;
  Scale scale;
  Schedule schedule;

  DEVICE int heads() const { return BY_KEYS ? int(heads_per_tile) : 1; }
  DEVICE int tensor_rows() const { return BY_KEYS ? batch.seq_k : batch.seq_q; }
  DEVICE int tensor_columns() const { return BY_KEYS ? batch.seq_q : batch.seq_k; }
};

// An array that may be empty, for the buffers that only some kernels have.
template <class T, int COUNT> struct Array {
  T items[COUNT];
  DEVICE T& operator[](int i) { return items[i]; }
};
template <class T> struct Array<T, 0> { __device__ T& operator[](int); };

struct Shared {
  Matrix<GROUP_ROWS, DIM> x[X_BUFFERS][GROUPS];
  Matrix<BLOCK, DIM> y[STAGES];
  Matrix<BLOCK, DIM_V> y2[STAGES];
  Array<Matrix<GROUP_ROWS, DIM_V>, WANT_DX ? GROUPS : 0> x2;
  Array<Matrix<TILE_ROWS, BLOCK>, FUSED ? 2 : 0> ds;
  Array<SumStage, FUSED ? GROUPS * WARPGROUP / WARP : 0> dq;
  Statistics<BY_KEYS ? BLOCK : GROUP_ROWS> statistics[BY_KEYS ? STAGES : GROUPS];
  Pipe<X_BUFFERS> x_pipe[GROUPS];
  Pipe<1> x2_pipe[GROUPS];
  Pipe<STAGES> y_pipe, y2_pipe;
  Pipe<2> ds_pipe;
  Barrier landed[3];  // for each loading warp's CleanLoader
  Board<Tile> board;

  DEVICE void init() {
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      x_pipe[group].init(1, FUSED ? GROUPS : 1);
      x2_pipe[group].init(BY_KEYS ? 1 : 2, 1);
    }
    y_pipe.init(BY_KEYS ? 2 : 1, GROUPS);
    y2_pipe.init(1, GROUPS);
    ds_pipe.init(GROUPS * WARPGROUP / WARP, GROUPS);
    for (Barrier& barrier : landed) barrier.init(1);
    board.init();
    fence_shared_for_async();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// ---- Producers

DEVICE void plan_tiles(const Arguments& arguments, Shared& shared) {
  const Batch& batch = arguments.batch;
  Tickets<TILE_ROWS, BY_KEYS> tickets(batch, arguments.schedule, u32(batch.heads) / arguments.heads());
  shared.board.fill(tickets, [&](Tile& tile, Job job) {
    plan<TILE_ROWS, BLOCK, BY_KEYS>(tile, batch, job, arguments.heads());
    // dQ sums over the rows, so padding among them must be hidden in every block.
    if (FUSED && tile.band.end_row - tile.band.first_row < TILE_ROWS) tile.full.count = 0;
  });
}

DEVICE void stream_y(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[0]};
  for_each_block<BLOCK, STAGES>(shared.board, true, arguments.heads(), [&](Place at, int rows, Ring<STAGES> ring) {
    Barrier& full = shared.y_pipe.full[ring.slot];
    auto load = [&] {
      shared.y_pipe.await_free(ring);
      loader.load(shared.y[ring.slot], arguments.y, at, full, 0, rows, arguments.tensor_columns());
    };
    if constexpr (BY_KEYS) shared.statistics[ring.slot].load(arguments.statistics, arguments.batch, at, rows, full, load);
    else load();
  });
}

DEVICE void stream_y2(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[1]};
  for_each_block<BLOCK, STAGES>(shared.board, false, arguments.heads(), [&](Place at, int rows, Ring<STAGES> ring) {
    shared.y2_pipe.await_free(ring);
    loader.load(shared.y2[ring.slot], arguments.y2, at, shared.y2_pipe.full[ring.slot], 0, rows, arguments.tensor_columns());
  });
}

DEVICE void load_tiles(const Arguments& arguments, Shared& shared) {
  CleanLoader loader{shared.landed[2]};
  for (u32 index = 0;; ++index) {
    const Tile& tile = shared.board.await(index);
    if (!uniform(tile.blocks)) return;
    if (index > 0 && X_BUFFERS == 1) prefetch_rows<TILE_ROWS, DIM>(arguments.x, tile.rows);
    if (index > 0 && WANT_DX) prefetch_rows<TILE_ROWS, DIM_V>(arguments.x2, tile.rows);
    // Unless FUSED, a row of padding spoils only its own gradient, which is not kept.
    auto load = [&](auto& matrix, const TensorMap& map, auto& pipe, auto ring, int first) {
      pipe.await_free(ring);
      Place at = tile.rows.below(first);
      if (!FUSED) return matrix.load(map, at, pipe.full[ring.slot]);
      loader.load(matrix, map, at, pipe.full[ring.slot], tile.band.first_row - first, tile.band.end_row - first,
                  arguments.tensor_rows());
    };
    auto load_x = [&](int group) {
      auto ring = Ring<X_BUFFERS>::at(index);
      load(shared.x[ring.slot][group], arguments.x, shared.x_pipe[group], ring, group * GROUP_ROWS);
    };
    auto load_x2 = [&](int group) {
      int first = group * GROUP_ROWS;
      auto rows = [&] { load(shared.x2[group], arguments.x2, shared.x2_pipe[group], Ring<1>::at(index), first); };
      if constexpr (BY_KEYS) rows();
      else shared.statistics[group].load(arguments.statistics, arguments.batch, tile.rows.below(first),
                                         tile.band.end_row - first, shared.x2_pipe[group].full[0], rows);
    };
    // In the order in which the buffers fall free.
    constexpr bool X_FIRST = X_BUFFERS > 1, X_LAST = FUSED && !X_FIRST;
    ROLLED for (int group = 0; X_FIRST && group < GROUPS; ++group) load_x(group);
    ROLLED for (int group = 0; group < GROUPS; ++group) {
      if (!X_FIRST && !X_LAST) load_x(group);
      if constexpr (WANT_DX) load_x2(group);
    }
    ROLLED for (int group = 0; X_LAST && group < GROUPS; ++group) load_x(group);
  }
}

// ---- Consumers

class Consumer {
 public:
  DEVICE Consumer(const Arguments& arguments, Shared& shared, int warp)
      : arguments(arguments), shared(shared), warp(warp), group(warp / 4) {}

  DEVICE void run() {
    if (group == 1) pass_turn();
    for (; open_tile(); ++index) {
      Step step = {blocks - 1, 0};
      Step previous = {-1, 0};
      ROLLED while (step.block >= 0) {
        Step next = step.head + 1 < arguments.heads() ? Step{step.block, step.head + 1} : Step{step.block - 1, 0};
        take(step, previous, next.block < 0);
        previous = step;
        step = next;
      }
      if (FUSED && X_BUFFERS == 1) finish_dq(previous);
      write_gradients();
      if (FUSED && X_BUFFERS > 1) finish_dq(previous);
    }
    if (FUSED) await_stores_read();
  }

 private:
  struct Step { int block, head; };

  const Arguments& arguments;
  Shared& shared;
  const int warp, group;
  u32 index = 0;
  int blocks;
  FullBlocks full;
  Ring<STAGES> ring;
  u32 steps = 0;  // taken so far
  RowStatistics row_statistics;
  float dx[DIM / 2];
  float dv[DIM_V / 2];

  DEVICE Ring<X_BUFFERS> x_ring() const { return Ring<X_BUFFERS>::at(index); }
  DEVICE void await_turn() { named_sync(1 + group, 2 * WARPGROUP); }
  DEVICE void pass_turn() { named_arrive(2 - group, 2 * WARPGROUP); }

  DEVICE bool open_tile() {
    const Tile& tile = shared.board.await(index);
    blocks = uniform(tile.blocks);
    if (!blocks) return false;
    full = {uniform(tile.full.first), uniform(tile.full.count)};
    shared.x_pipe[group].await_full(x_ring());
    if (WANT_DX) shared.x2_pipe[group].await_full(Ring<1>::at(index));
    if constexpr (!BY_KEYS) row_statistics = shared.statistics[group].of_rows();
    return true;
  }

  DEVICE const auto& statistics() const {
    if constexpr (BY_KEYS) return shared.statistics[ring.slot];
    else return row_statistics;
  }

  DEVICE void take(Step step, Step previous, bool is_last) {
    const bool add = previous.block >= 0;
    float p[BLOCK / 2], ds[BLOCK / 2];
    u32 p_pairs[BLOCK / 4], ds_pairs[BLOCK / 4];

    shared.y_pipe.await_full(ring);
    await_turn();
    start_dot_rows<DIM>(p, shared.x[x_ring().slot][group], shared.y[ring.slot]);
    if constexpr (WANT_DX) {
      shared.y2_pipe.await_full(ring);
      start_dot_rows<DIM_V>(ds, shared.x2[group], shared.y2[ring.slot]);
    }
    pass_turn();
    mma_wait<WANT_DX>(p);
    if (!FUSED) shared.x_pipe[group].release(x_ring(), is_last);
    arguments.scale.prescale(p);
    if (!full.has(step.block)) hide(p, shared.board[index].band, group * GROUP_ROWS, step.block * BLOCK, -INFINITY);
    to_probabilities(p, statistics(), arguments.scale.softmax);

    if constexpr (WANT_DX) {
      mma_wait<0>(ds);
      shared.x2_pipe[group].release(Ring<1>::at(index), is_last);
      if (!WANT_DV) shared.y2_pipe.release(ring);
      to_score_gradients(ds, p, statistics());
      pack_all(ds_pairs, ds);
    } else {
      __syncwarp();
      shared.y_pipe.release(ring);
      shared.y2_pipe.await_full(ring);
    }
    if (WANT_DV) pack_all(p_pairs, p);
    await_turn();
    if constexpr (WANT_DX) start_product(dx, ds_pairs, shared.y[ring.slot], add);
    if constexpr (WANT_DV) start_product(dv, p_pairs, shared.y2[ring.slot], add);

    if constexpr (FUSED) {
      float dq[LINE / 2];
      if (add) {
        start_dq(dq);
        pass_turn();
        share(ds_pairs);
        finish_products<1>();
        add_dq(dq, previous);
      } else {
        pass_turn();
        share(ds_pairs);
        finish_products<0>();
        shared.x_pipe[1 - group].await_full(x_ring());
      }
    } else {
      pass_turn();
      finish_products<0>();
    }
    ring.advance();
    ++steps;
  }

  template <int PENDING> DEVICE void finish_products() {
    if constexpr (WANT_DX) {
      mma_wait<PENDING + WANT_DV>(dx);
      shared.y_pipe.release(ring);
    }
    if constexpr (WANT_DV) {
      mma_wait<PENDING>(dv);
      shared.y2_pipe.release(ring);
    }
  }

  DEVICE void share(const u32 (&ds_pairs)[BLOCK / 4]) {
    auto at = Ring<2>::at(steps);
    shared.ds_pipe.await_free(at);
    shared.ds[at.slot].write<BLOCK>([&](int i) { return ds_pairs[i]; }, group * GROUP_ROWS);
    shared.ds_pipe.full[at.slot].arrive();
  }

  // The warpgroups split a block's dQ by columns if it has two panels, and otherwise by rows.
  DEVICE int dq_panel() const { return SUM_PANELS > 1 ? group : 0; }
  DEVICE int dq_row() const { return SUM_PANELS > 1 ? 0 : group * GROUP_ROWS; }

  // Of the previous step.
  DEVICE void start_dq(float (&dq)[LINE / 2]) {
    auto at = Ring<2>::at(steps - 1);
    shared.ds_pipe.await_full(at);
    start_dot_columns(dq, shared.ds[at.slot], dq_row(), shared.x[x_ring().slot], dq_panel() * LINE);
  }

  DEVICE void add_dq(float (&dq)[LINE / 2], Step step) {
    const Tile& tile = shared.board[index];
    int row = step.block * BLOCK + dq_row() + warp % 4 * WARP_ROWS;
    Place at = {tile.columns.row + row, tile.columns.head + step.head, tile.columns.batch};
    float* target = sum_row(arguments.dq_sum, arguments.batch.heads, arguments.batch.seq_q, at, dq_panel());
    int rows = tile.band.end_column - row;
    mma_wait<0>(dq);
    shared.ds_pipe.release(Ring<2>::at(steps - 1));
    shared.dq[warp].add(dq, target, at.row, rows);
  }

  DEVICE void finish_dq(Step last) {
    if constexpr (FUSED) {
      float dq[LINE / 2];
      start_dq(dq);
      add_dq(dq, last);
      UNROLL for (int owner = 0; owner < GROUPS; ++owner) shared.x_pipe[owner].release(x_ring());
    }
  }

  template <int N> DEVICE void write(const Rows& tensor, float (&gradient)[N], float factor) const {
    const Tile& tile = shared.board[index];
    int first = group * GROUP_ROWS;
    bool padding[2];
    UNROLL for (int half = 0; half < 2; ++half) padding[half] = !tile.band.has_row(first + fragment_row(half));
    zero_rows_if(gradient, padding);
    // Where several tiles share a KV head, each writes to a head of its own.
    Place at = {tile.rows.row + first, BY_KEYS ? int(u32(tile.columns.head) / arguments.heads()) : tile.rows.head, tile.rows.batch};
    auto pair = [&](int i) { return pack(gradient[2 * i] * factor, gradient[2 * i + 1] * factor); };
    tensor.write<2 * N>(pair, at, tile.rows_to_write - first);
  }

  DEVICE void write_gradients() {
    if constexpr (WANT_DX) write(arguments.dx, dx, arguments.scale.given);
    if constexpr (WANT_DV) write(arguments.dv, dv, 1);
  }
};

extern "C" __global__ void __launch_bounds__(WARPGROUP * (1 + GROUPS), 1)
KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  int warp = uniform(threadIdx.x / WARP);
  if (warp == 0 && elected()) shared.init();
  __syncthreads();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) plan_tiles(arguments, shared);
    if (warp == 1) stream_y(arguments, shared);
    if (warp == 2) stream_y2(arguments, shared);
    if (warp == 3) load_tiles(arguments, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(arguments, shared, warp - 4).run();
  }
}
