// Matrices of 16-bit elements in shared memory, their products, and the way of a result back to global memory.
//
// A warpgroup's 64 x N result lies in N / 2 floats a thread. Warp w has rows 16w to 16w + 15. In a thread,
// element i has row lane / 4 + 8 * half_of(i) of those, and column column_of(i) + 2 * (lane % 4).
// Rounded to pairs of elements, the same layout is that of a product's left operand in registers.
#pragma once
#include "common/ptx.cuh"

constexpr int GROUP_ROWS = 64;   // rows of one warpgroup's product
constexpr int WARP_ROWS = 16;
constexpr int MMA_DEPTH = 16;    // terms that one instruction sums
constexpr int LINE = 64;         // elements in the 128 bytes over which the swizzle works
constexpr int LINE_BYTES = 128;

DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // in the first lane of a quad
DEVICE constexpr int element_at(int half, int own_column) { return own_column / 2 * 4 + 2 * half + own_column % 2; }

// Rows among the warpgroup's 64: this warp's first, and that of one half of this thread's elements.
DEVICE int warp_row() { return threadIdx.x % WARPGROUP / WARP * WARP_ROWS; }
DEVICE int fragment_row(int half) { return warp_row() + lane_index() / 4 + 8 * half; }

// Stored as panels of 64 columns, each with the 128-byte swizzle.
template <int ROWS, int COLUMNS> struct alignas(1024) Matrix {
  static constexpr int HEIGHT = ROWS, BREADTH = COLUMNS;
  static constexpr int PANELS = ceil_div(COLUMNS, LINE);
  static constexpr int PANEL_BYTES = ROWS * LINE_BYTES;
  Element elements[PANELS][ROWS][LINE];

  DEVICE u32 panel(int index) const { return shared_address(this) + index * PANEL_BYTES; }

  DEVICE u32 address(u32 row, u32 column) const {
    return panel(column / LINE) + row * LINE_BYTES + ((column % LINE / 8) ^ (row % 8)) * 16 + column % 8 * 2;
  }

  // From an address among a row's first 16 columns, so many times 16 columns further. The swizzle makes that an xor.
  static DEVICE u32 along(u32 address, int steps) { return (address ^ (steps % 4 * 32)) + steps / 4 * PANEL_BYTES; }

  // The low word of a wgmma descriptor, whose second field is the distance between panels. In a cluster, an address
  // has the CTA's rank in its high bits.
  DEVICE u32 descriptor() const { return ((PAIRED ? panel(0) & 0x3ffff : panel(0)) >> 4) + (PANEL_BYTES >> 4 << 16); }
  // What to add to it to start at another row (a multiple of 8) and column.
  static DEVICE constexpr u32 step(int row, int column) {
    return (column / LINE * PANEL_BYTES + row * LINE_BYTES + column % LINE * 2) >> 4;
  }

  // By a warp: starts to load WIDTH columns of a box of a tensor, and arrives at the barrier once.
  template <int WIDTH = COLUMNS, int BOX_ROWS = ROWS, bool ONCE = false>
  DEVICE void load(const TensorMap& map, Place at, Barrier& landed, int column = rank_in_pair() * WIDTH) {
    if (!elected()) return landed.arrive_for_racecheck();
    landed.arrive_expecting(ceil_div(WIDTH, LINE) * BOX_ROWS * LINE_BYTES);
    UNROLL for (int i = 0; i < ceil_div(WIDTH, LINE); ++i)
      load_box<ONCE>(panel(i), map, column + i * LINE, at, landed);
  }

  template <bool ONCE> DEVICE void load_whole(const TensorMap& map, Place at, Barrier& landed) {
    load<COLUMNS, ROWS, ONCE>(map, at, landed);
  }

  // By a warp.
  template <int WIDTH> DEVICE void store(const TensorMap& map, Place at) const {
    if (!elected()) return;
    UNROLL for (int i = 0; i < ceil_div(WIDTH, LINE); ++i) store_box(map, i * LINE, at, panel(i));
    commit_stores();
  }

  // By a warp.
  DEVICE void zero_rows(int first, int end) {
    ROLLED for (int offset = first * LINE_BYTES + lane_index() * 16; offset < end * LINE_BYTES; offset += WARP * 16) {
      UNROLL for (int i = 0; i < PANELS; ++i) store_vector(panel(i) + offset, {});
    }
    publish_shared();
  }

  // This thread's `start` for a write to, or a read from, the 64 rows from `first_row`.
  DEVICE u32 own_start(int first_row = 0) const {
    return address(first_row + warp_row() + lane_index() % 16, lane_index() / 16 * 8);
  }

  // By a warpgroup: writes a result of WIDTH columns, given as pair(i). It needs `publish_shared` afterwards.
  template <int WIDTH, class Pair> static DEVICE void write(u32 start, Pair pair) {
    UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
      u32 pairs[4] = {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)};
      store_matrices(along(start, i), pairs);
    }
  }
};

// Into L2, by a warp, through a map whose boxes have 64 rows.
template <int ROWS, int COLUMNS> DEVICE void prefetch_rows(const TensorMap& map, Place at) {
  if (!elected()) return;
  ROLLED for (int row = 0; row < ROWS; row += GROUP_ROWS) {
    UNROLL for (int column = 0; column < COLUMNS; column += LINE)
      prefetch_box(map, rank_in_pair() * COLUMNS + column, at.below(row));
  }
}

// The first columns of a warpgroup's left operand, in registers, where products read them without shared memory.
template <int COLUMNS> struct HeldColumns {
  u32 pairs[COLUMNS ? COLUMNS / MMA_DEPTH : 1][4];

  template <class A> DEVICE void read(const A& a) {
    UNROLL for (int i = 0; i != COLUMNS / MMA_DEPTH; ++i) load_matrices<false>(pairs[i], A::along(a.own_start(), i));
  }
};

// Starts result = a b^T over the first DEPTH columns of both, for the 64 rows of a.
template <int DEPTH, int HELD = 0, int N, class A, class B>
DEVICE void start_dot_rows(float (&result)[N], const A& a, const B& b, const HeldColumns<HELD>& held = {}) {
  static_assert(DEPTH <= A::BREADTH && DEPTH <= B::BREADTH);
  u32 left = a.descriptor();
  u32 right = b.descriptor();
  mma_begin();
  if constexpr (HELD > 0) {
    UNROLL for (int k = 0; k < HELD; k += MMA_DEPTH)
      mma<0>(result, held.pairs[k / MMA_DEPTH], right + B::step(0, k), k > 0);
  }
  UNROLL for (int k = HELD; k < DEPTH; k += MMA_DEPTH)
    mma<0, 0>(result, left + A::step(0, k), right + B::step(0, k), k > 0);
  mma_commit();
}

// Starts result = a^T b, for 64 columns of each. The rows of b are those of several matrices in a row.
template <int N, class A, class B, int PARTS>
DEVICE void start_dot_columns(float (&result)[N], const A& a, int a_column, const B (&b)[PARTS], int b_column) {
  u32 left = a.descriptor() + a_column / LINE * A::step(0, LINE);
  u32 right = b[0].descriptor() + b_column / LINE * B::step(0, LINE);
  mma_begin();
  UNROLL for (int k = 0; k < PARTS * GROUP_ROWS; k += MMA_DEPTH) {
    u32 part = k / GROUP_ROWS * (sizeof(B) >> 4);
    mma<1, 1>(result, left + A::step(k, 0), right + part + B::step(k % GROUP_ROWS, 0), k > 0);
  }
  mma_commit();
}

// Starts result = a b, or adds that to it, with a in registers, for the columns of b from `column`. One instruction
// takes the first WIDEST columns, and another any more.
template <int WIDEST = 256, int N, int M, class B>
DEVICE void start_product(float (&result)[N], const u32 (&a)[M], const B& b, bool add, int column = 0) {
  constexpr int FIRST = 2 * N < WIDEST ? N : WIDEST / 2;
  u32 right = b.descriptor() + column / LINE * B::step(0, LINE);
  mma_begin();
  UNROLL for (int i = 0; i < M / 4; ++i) {
    mma<1>(reinterpret_cast<float(&)[FIRST]>(result), a + 4 * i, right + B::step(i * MMA_DEPTH, 0), add || i > 0);
    if constexpr (FIRST < N) {
      auto& rest = reinterpret_cast<float(&)[N - FIRST]>(result[FIRST]);
      mma<1>(rest, a + 4 * i, right + B::step(i * MMA_DEPTH, WIDEST), add || i > 0);
    }
  }
  mma_commit();
}

// Likewise in FP8, with b transposed. The caller commits the group, to which it may add other products.
template <int N, int M, class B>
DEVICE void issue_fp8_product(float (&result)[N], const u32 (&a)[M], const B& b, bool add) {
  u32 right = b.descriptor();
  mma_begin();
  UNROLL for (int i = 0; i < M / 4; ++i) mma<0>(result, a + 4 * i, right + B::step(0, i * MMA_DEPTH), add || i > 0);
}

// Rounds a result to a left operand in FP8. That has four neighbouring columns in a register, but a result only two.
// So this leaves each 16 columns in another order, and the rows of the other operand must follow it.
template <int N> DEVICE void round_to_operand(u32 (&fours)[N], const float (&values)[4 * N]) {
  UNROLL for (int i = 0; i < N; ++i) {
    int first = i / 2 * 8 + i % 2 * 2;
    fours[i] = round_to_fp8(values[first], values[first + 1], values[first + 4], values[first + 5]);
  }
  pin(fours);
}

// Likewise in 16 bits, where the order stays.
template <bool TO_F16 = false, int N> DEVICE void round_to_operand(u32 (&pairs)[N], const float (&values)[2 * N]) {
  UNROLL for (int i = 0; i < N; ++i) pairs[i] = round_pair<TO_F16>(values[2 * i], values[2 * i + 1]);
  pin(pairs);
}

// Unlike a factor of 0, this also clears NaN. Few rows need it, and the others pay only for a vote.
template <int N> DEVICE void zero_rows_if(float (&values)[N], const bool (&chosen)[2]) {
  if (!__any_sync(ALL_LANES, chosen[0] | chosen[1])) return;
  UNROLL for (int i = 0; i < N; ++i) values[i] = chosen[half_of(i)] ? 0 : values[i];
}

// Over the four lanes that share a row.
template <class T> DEVICE T quad_max(T x) {
  x = max(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Among four neighbouring lanes, item i of lane j becomes item j of lane i.
DEVICE void transpose_in_quad(u32 (&items)[4]) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    bool upper = lane_index() & distance;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      u32 received = __shfl_xor_sync(ALL_LANES, upper ? items[i] : items[i + distance], distance);
      items[i] = upper ? received : items[i];
      items[i + distance] = upper ? items[i + distance] : received;
    }
  }
}

// Where the two halves of a thread's elements belong in a tensor.
struct OwnRows {
  Place at[2];
  bool exists[2];
};

// A (batch, seq, heads, dim) tensor for ordinary loads and stores. Strides are in elements.
struct Rows {
  FIELDS(Rows)

  DEVICE Element* at(Place place) const {
    return data + place.batch * batch_stride + place.row * row_stride + place.head * head_stride;
  }

  DEVICE Rows from_column(int column) const {
    return {data + column, batch_stride, row_stride, head_stride, dim - column};
  }

  // By a warpgroup: writes a result as floats, each in the place of two elements.
  template <int N> DEVICE void write_floats(const float (&values)[N], const OwnRows& rows, float factor = 1) const {
    UNROLL for (int i = 0; i < N; i += 2) {
      int column = 2 * (column_of(i) + lane_index() % 4 * 2);
      bool exists = rows.exists[half_of(i)] & (column < dim);
      store_if(exists, at(rows.at[half_of(i)]) + column, values[i] * factor, values[i + 1] * factor);
    }
  }

  // By a warpgroup: writes a result of WIDTH columns, given as pair(i), 16 bytes a thread.
  template <int WIDTH, class Pair> DEVICE void write(Pair pair, const OwnRows& rows) const {
    constexpr int N = WIDTH / 4;
    int column = lane_index() % 4 * 8;
    int end = WIDTH % 32 ? min(int(dim), WIDTH) : int(dim);  // a quad stores 32 columns at a time
    UNROLL for (int half = 0; half < 2; ++half) {
      Element* target = at(rows.at[half]) + column;
      int width = rows.exists[half] ? end - column : 0;
      UNROLL for (int i = 0; i < N; i += 8) {
        u32 items[4];
        UNROLL for (int j = 0; j < 4; ++j) items[j] = i + 2 * j < N ? pair(i + 2 * j + half) : 0;
        transpose_in_quad(items);
        store_if(4 * i < width, target + 4 * i, items);
      }
    }
  }
};
