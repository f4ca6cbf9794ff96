// The backward of top-k attention, in one pass. A run keeps a tile of 64 rows, and gathers blocks of BLOCK rows of the
// other side (see sides.cuh). Operands are named as in backward.cu:
//
//              qk_tile  vdo_tile  qk_block  vdo_block  kept      scattered
//   BY_KEYS    K        V         Q         dO         dK, dV    dQ
//   otherwise  Q        dO        K         V          dQ        dK, dV
//
// The kept gradients stay in registers. The others are added to a sum in global memory, in no fixed order.
// They are computed transposed, since a product needs 64 rows and a block may have fewer.
// With V_IN_K, V is K's first columns, and with JOINS_DV its gradient is added to K's.
//
// Warpgroups
//   0    gathers the rows, and computes S, dP, P and dS, one block ahead of the others
//   1... each take up to three panels of 64 channels of the kept gradients, and their share of the scattered ones
//
// Shared memory: the two tiles, and two stages each of the blocks, of their columns' descriptions, and of P and dS,
// which are transposed. Barrier SCORED says that a block's P and dS are there. KEPT says that its rows are no longer
// needed, which for a run's last block includes the tiles.
#include "config.cuh"
#include "backward/derivatives.cuh"
#include "common/pipes.cuh"
#include "topk/sides.cuh"

constexpr int PANELS = ceil_div(DIM, LINE), V_PANELS = ceil_div(DIM_V, LINE);
constexpr int KEPT_PANELS = PANELS + BY_KEYS * V_PANELS, OWN_PANELS = ceil_div(KEPT_PANELS, WORKERS);
constexpr int SCATTERED_PANELS = PANELS + (BY_KEYS || JOINS_DV ? 0 : V_PANELS);
constexpr int SCORES = BLOCK / 2;
enum { SCORED = 1, KEPT, LOADED };

using Scores = float[SCORES];
using Transposed = Matrix<BLOCK, GROUP_ROWS>;

struct Shared {
  SHARED_BUFFERS  // see shared_memory.py
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Both are templates so that each may use what only its own `Side` has.
template <class Side> class Scorer {
 public:
  DEVICE Scorer(const Arguments& arguments, Shared& shared) : arguments(arguments), shared(shared), side(arguments) {}

  DEVICE void run() {
    while (side.next_run() && side.blocks) {
      find(0);
      start_tiles();
      start_block(0);
      read_row_statistics();
      finish_copies();
      named_sync(LOADED, WARPGROUP);
      ROLLED for (int block = 0; block < side.blocks; ++block) {
        Scores s, dp;
        start_s_and_dp(s, dp, block % 2);
        if (block + 1 < side.blocks) start_block(block + 1);
        mma_wait<0>(s, dp);
        compute_p_and_ds(s, dp, shared.columns[block % 2]);
        write_transposed(shared.p[block % 2], s);
        write_transposed(shared.ds[block % 2], dp);
        finish_copies();
        named_arrive(SCORED, THREADS);
        named_sync(KEPT, THREADS);
      }
    }
  }

 private:
  static constexpr int LANES = 8, ROW_STEP = WARPGROUP / LANES;  // that share a row, and the rows of one copy

  const Arguments& arguments;
  Shared& shared;
  Side side;
  const int first_row = threadIdx.x / LANES;
  int found[BLOCK / ROW_STEP];
  float2 base_and_shift[2];  // these two are for queries as rows
  float delta[2];

  // Whole panels, with zeros beyond the head size.
  template <class Target> DEVICE void start_row(Target& target, int row, const Rows& source, Place at) const {
    int column = lane_index() % LANES * 8;
    u64 start = u64(source.at(at) + column);
    UNROLL for (int i = 0; i < target.PANELS; ++i) {
      bool exists = at.batch >= 0 && i * LINE + column < int(source.dim);
      start_gather(target.address(row, column) + i * target.PANEL_BYTES, start + i * LINE_BYTES, exists);
    }
  }

  DEVICE void start_tiles() const {
    ROLLED for (int row = first_row; row < GROUP_ROWS; row += ROW_STEP) {
      start_row(shared.qk_tile[0], row, arguments.qk_tile, side.row(row));
      start_row(shared.vdo_tile[0], row, arguments.vdo_tile, side.row(row));
    }
  }

  DEVICE void find(int block) {
    UNROLL for (int i = 0; i < BLOCK / ROW_STEP; ++i) found[i] = side.find(block * BLOCK + first_row + i * ROW_STEP);
  }

  DEVICE void start_block(int block) {
    UNROLL for (int i = 0; i < BLOCK / ROW_STEP; ++i) {
      int row = first_row + i * ROW_STEP;
      Located located = side.locate(block * BLOCK + row, found[i]);
      start_row(shared.qk_block[block % 2], row, arguments.qk_block, located.at);
      if constexpr (!V_IN_K) start_row(shared.vdo_block[block % 2], row, arguments.vdo_block, located.at);
      Column& column = shared.columns[block % 2][row];
      if (lane_index() % LANES == 0) column.sum_row = located.sum_row;
      if constexpr (BY_KEYS) side.start_describing(column, located.at);
    }
    find(block + 1);
  }

  static DEVICE void finish_copies() {
    await_copies<0>();
    fence_shared_for_async();
  }

  DEVICE void read_row_statistics() {
    UNROLL for (int half = 0; !BY_KEYS && half < 2; ++half) {
      Place at = side.row(fragment_row(half));
      i64 index = arguments.batch.query_index(at);
      base_and_shift[half] = at.batch >= 0 ? arguments.statistics.base_and_shift[index] : float2{0, INFINITY};
      delta[half] = at.batch >= 0 ? arguments.statistics.delta[index] : 0;
    }
  }

  DEVICE void start_s_and_dp(Scores& s, Scores& dp, int stage) const {
    start_dot_rows<DIM>(s, shared.qk_tile[0], shared.qk_block[stage]);
    if constexpr (V_IN_K) start_dot_rows<DIM_V>(dp, shared.vdo_tile[0], shared.qk_block[stage]);
    else start_dot_rows<DIM_V>(dp, shared.vdo_tile[0], shared.vdo_block[stage]);
  }

  // Turns S into P and dP into dS, by the forward's own steps.
  DEVICE void compute_p_and_ds(Scores& s, Scores& dp, const Column* columns) const {
    const Scoring& scoring = arguments.scoring;
    if (SOFTCAP) take_tanh(s, scoring.cap_scale);
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const Column& column = columns[column_of(i) + 2 * (lane_index() % 4)];
      bool is_visible = column.sum_row >= 0;
      if constexpr (BY_KEYS) {
        int key = side.first_key + fragment_row(half_of(i));
        is_visible = (column.visible.x <= key) & (key < column.visible.y);
      }
      float2 reference = BY_KEYS ? column.base_and_shift : base_and_shift[half_of(i)];
      float score = PRESCALE ? __fmul_rn(s[i], scoring.gain) : s[i];
      float p = exp2_approx(fmaf(score - reference.x, scoring.units.exponent, -reference.y));
      float ds = p * (dp[i] - (BY_KEYS ? column.delta : delta[half_of(i)]));
      SoftcapGradient::chain(ds, s[i]);
      s[i] = is_visible ? p : 0;
      dp[i] = is_visible ? ds * (JOINS_DV ? scoring.scale : 1) : 0;
    }
  }

  static DEVICE void write_transposed(Transposed& target, const Scores& values) {
    int lane = lane_index();
    u32 start = target.address(lane / 16 * 8 + lane % 8, warp_row() + lane / 8 % 2 * 8);
    UNROLL for (int i = 0; i < SCORES; i += 8) {
      u32 pairs[4];
      UNROLL for (int j = 0; j < 4; ++j) pairs[j] = round_pair(values[i + 2 * j], values[i + 2 * j + 1]);
      store_transposed_matrices(start + 2 * i * LINE_BYTES, pairs);
    }
  }
};

template <class Side> class Worker {
 public:
  DEVICE Worker(const Arguments& arguments, Shared& shared, int index)
      : arguments(arguments), shared(shared), side(arguments), index(index) {}

  DEVICE void run() {
    while (side.next_run()) {
      float kept[OWN_PANELS][LINE / 2] = {};
      ROLLED for (int block = 0; block < side.blocks; ++block) {
        bool is_last = block + 1 == side.blocks;
        named_sync(SCORED, THREADS);
        add_to_kept(kept, block % 2);
        int sum_rows[BLOCK / 4];
        UNROLL for (int c = 0; c < BLOCK / 4; ++c)
          sum_rows[c] = shared.columns[block % 2][c / 2 * 8 + 2 * (lane_index() % 4) + c % 2].sum_row;
        if (!is_last) named_arrive(KEPT, THREADS);
        ROLLED for (int panel = index; panel < SCATTERED_PANELS; panel += WORKERS) scatter(panel, block % 2, sum_rows);
        if (is_last) named_arrive(KEPT, THREADS);
      }
      UNROLL for (int i = 0; i < OWN_PANELS; ++i) write_kept(kept[i], index * OWN_PANELS + i);
    }
  }

 private:
  const Arguments& arguments;
  Shared& shared;
  Side side;
  const int index;

  // With JOINS_DV, dS has the scale already.
  DEVICE float factor_of(int panel) const { return !JOINS_DV && panel < PANELS ? arguments.scoring.scale : 1; }

  template <class Of> static DEVICE u32 descriptor(const Of& matrix, int panel) {
    return matrix.descriptor() + panel * Of::step(0, LINE);
  }

  // A panel beyond the last repeats that, and is not written.
  DEVICE void add_to_kept(float (&kept)[OWN_PANELS][LINE / 2], int stage) const {
    UNROLL for (auto& own : kept) pin(own);
    mma_begin();
    UNROLL for (int i = 0; i < OWN_PANELS; ++i) {
      int panel = min(index * OWN_PANELS + i, KEPT_PANELS - 1);
      u32 left = shared.ds[stage].descriptor(), right = descriptor(shared.qk_block[stage], panel);
      if constexpr (BY_KEYS) {
        left = panel < PANELS ? left : shared.p[stage].descriptor();
        right = panel < PANELS ? right : descriptor(shared.vdo_block[stage], panel - PANELS);
      }
      UNROLL for (int k = 0; k < BLOCK; k += MMA_DEPTH)
        mma<1, 1>(kept[i], left + Transposed::step(k, 0), right + Transposed::step(k, 0), true);
    }
    mma_commit();
    UNROLL for (auto& own : kept) mma_wait<0>(own);
  }

  static DEVICE void multiply(Scores& part, u32 tile, const Transposed& weights, bool add) {
    mma_begin();
    UNROLL for (int k = 0; k < TILE_ROWS; k += MMA_DEPTH)
      mma<1, 0>(part, tile + Transposed::step(k, 0), weights.descriptor() + Transposed::step(0, k), add || k > 0);
    mma_commit();
    mma_wait<0>(part);
  }

  // A thread's two channels are 8 apart, and in the sum they are neighbours.
  DEVICE void scatter(int panel, int stage, const int (&sum_rows)[BLOCK / 4]) const {
    Scores part;
    bool is_of_v = SCATTERED_PANELS > PANELS && panel >= PANELS;
    u32 tile = is_of_v ? descriptor(shared.vdo_tile[0], panel - PANELS) : descriptor(shared.qk_tile[0], panel);
    multiply(part, tile, is_of_v ? shared.p[stage] : shared.ds[stage], false);
    if (JOINS_DV && panel < V_PANELS) multiply(part, descriptor(shared.vdo_tile[0], panel), shared.p[stage], true);
    float factor = factor_of(panel), *own = arguments.scattered_sum + panel * LINE + warp_row() + lane_index() / 4 * 2;
    UNROLL for (int c = 0; c < BLOCK / 4; ++c) {
      float* target = own + i64(sum_rows[c]) * (SCATTERED_PANELS * LINE);
      add_pair_if(sum_rows[c] >= 0, target, part[element_at(0, c)] * factor, part[element_at(1, c)] * factor);
    }
  }

  DEVICE void write_kept(const float (&kept)[LINE / 2], int panel) const {
    float factor = factor_of(panel);
    OwnRows rows;
    UNROLL for (int half = 0; half < 2; ++half) {
      rows.at[half] = side.row(fragment_row(half));
      rows.exists[half] = rows.at[half].batch >= 0 && panel < KEPT_PANELS;
    }
    if constexpr (BY_KEYS) {
      UNROLL for (int i = 0; i < LINE / 2; i += 2) {
        i64 row = i64(side.first_key + fragment_row(half_of(i))) * arguments.kv_heads + side.kv_head;
        float* target = arguments.kept_sum + (row * KEPT_PANELS + panel) * LINE + column_of(i) + 2 * (lane_index() % 4);
        add_pair_if(rows.exists[half_of(i)], target, kept[i] * factor, kept[i + 1] * factor);
      }
    } else {
      auto pair = [&](int i) { return round_pair(kept[2 * i] * factor, kept[2 * i + 1] * factor); };
      arguments.dq.from_column(panel * LINE).write<LINE>(pair, rows);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) KERNEL(const __grid_constant__ Arguments arguments) {
  extern __shared__ Shared memory[];
  int group = uniform(threadIdx.x / WARPGROUP);
  await_previous_kernel();
  if (group == 0) {
    if (WORKERS == 3) shrink_registers<SCORER_REGISTERS>();
    Scorer<Side>(arguments, memory[0]).run();
  } else {
    if (WORKERS == 3) grow_registers<(512 - SCORER_REGISTERS) / WORKERS / 8 * 8>();
    Worker<Side>(arguments, memory[0], group - 1).run();
  }
}
