// Products of one warp, whose result has 16 rows in the layout of matrix.cuh, and their operands in shared memory.
#pragma once
#include "common/matrix.cuh"

constexpr int WIDEST = DIM > DIM_V ? DIM : DIM_V;

template <class T> DEVICE T* in_shared(u32 address) {
  return static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), sizeof(T)));
}

// sums[0..3] += a b, for 16 x 16 elements of a and 16 x 8 of b.
DEVICE void warp_mma(float* sums, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." DTYPE "." DTYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// 16 x 16 elements, a pair to a register.
struct Square {
  u32 pairs[4];

  // Its four 8 x 8 quarters come in the order of a result's, down the left half first. With ACROSS, the upper two do.
  template <bool ACROSS, bool TRANSPOSE> static DEVICE Square load(u32 corner, u32 pitch) {
    u32 lane = lane_index();
    u32 row = ACROSS ? lane / 16 * 8 + lane % 8 : lane % 16;
    u32 half = ACROSS ? lane / 8 % 2 : lane / 16;
    Square square;
    load_matrices<TRANSPOSE>(square.pairs, corner + row * pitch + half * 16);
    return square;
  }

  static DEVICE Square rounded(const float* values) {
    Square square;
    UNROLL for (int i = 0; i < 4; ++i) square.pairs[i] = round_pair(values[2 * i], values[2 * i + 1]);
    return square;
  }

  // sums[0..7] += this times `right`.
  DEVICE void multiply(float* sums, const Square& right) const {
    warp_mma(sums, pairs, right.pairs);
    warp_mma(sums + 4, pairs, right.pairs + 2);
  }
};

// Rows in shared memory. Each is padded to an odd multiple of 16 bytes, so that eight in a row share no bank.
template <int COLUMNS> struct PaddedRows {
  static constexpr u32 PITCH = 2 * COLUMNS + 16;
  u32 start;

  DEVICE PaddedRows below(int rows) const { return {start + rows * PITCH}; }
  DEVICE Square left_operand(int column) const { return Square::load<false, false>(start + 2 * column, PITCH); }
  DEVICE Square right_operand(int column) const { return Square::load<false, true>(start + 2 * column, PITCH); }
  DEVICE Square transposed_right_operand(int column) const {
    return Square::load<true, false>(start + 2 * column, PITCH);
  }

  // By a warp: starts to copy 16 rows. Those outside `first` to `end` become zeros, since even a probability of 0 lets
  // a NaN through.
  template <int WIDTH = COLUMNS> DEVICE void load(const Rows& tensor, Place at, int first, int end) const {
    for_each_vector<WIDTH>(tensor, at, first, end, [](u32 own, const Element* there, bool fits, bool exists) {
      if (fits) start_copy(own, there, exists);
    });
  }

  // By a warp: writes the first `count` rows of its result, given as pair(i), by way of these 16 rows.
  template <int WIDTH, class Pair> DEVICE void write(Pair pair, const Rows& tensor, Place at, int count) const {
    __syncwarp();
    UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
      u32 pairs[4] = {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)};
      store_matrices(below(lane_index() % 16).start + lane_index() / 16 * 16 + 32 * i, pairs);
    }
    __syncwarp();
    for_each_vector<WIDTH>(tensor, at, 0, max(count, 0), [&](u32 own, Element* there, bool fits, bool exists) {
      uint4 vector = load_vector(fits ? own : start);
      store_if(exists, there, {vector.x, vector.y, vector.z, vector.w});
    });
  }

 private:
  // Calls visit(its address here, that in the tensor, whether it lies within WIDTH, whether the tensor has it) for
  // this lane's vectors of 16 bytes.
  template <int WIDTH, class Visit>
  DEVICE void for_each_vector(const Rows& tensor, Place at, int first, int end, Visit visit) const {
    constexpr int LANES = WIDTH <= 16 ? 2 : WIDTH <= 32 ? 4 : WIDTH <= 64 ? 8 : 16;  // that share a row
    u32 row = lane_index() / LANES, column = lane_index() % LANES * 8;
    Element* there = tensor.at(at) + (row * tensor.row_stride + column);
    u32 count = column < u32(tensor.dim) ? end - first : 0;
    UNROLL for (int done = 0; done < WARP_ROWS; done += WARP / LANES, there += WARP / LANES * tensor.row_stride)
      visit(below(row + done).start + 2 * column, there, column < WIDTH, row + done - first < count);
  }
};

// A warp's 16 rows, held as the left operand of many products.
template <int COLUMNS> class HeldRows {
 public:
  DEVICE explicit HeldRows(PaddedRows<COLUMNS> rows) {
    UNROLL for (int i = 0; i < COLUMNS / MMA_DEPTH; ++i) squares[i] = rows.left_operand(i * MMA_DEPTH);
  }
  DEVICE const Square& left_operand(int column) const { return squares[column / MMA_DEPTH]; }

 private:
  Square squares[COLUMNS / MMA_DEPTH];
};

// result = a b^T, for 16 rows of a and 2 N of b.
template <int N, class A, int DEPTH> DEVICE void dot_rows(float (&result)[N], const A& a, PaddedRows<DEPTH> b) {
  UNROLL for (int i = 0; i < N; ++i) result[i] = 0;
  UNROLL for (int k = 0; k < DEPTH; k += MMA_DEPTH) {
    Square left = a.left_operand(k);
    UNROLL for (int i = 0; i < N; i += 8) left.multiply(result + i, b.below(2 * i).transposed_right_operand(k));
  }
}

// sum += a b, where a is a result that is rounded to elements.
template <int N, int COLUMNS>
DEVICE void add_product(float (&sum)[COLUMNS / 2], const float (&a)[N], PaddedRows<COLUMNS> b) {
  UNROLL for (int i = 0; i < N; i += 8) {
    Square left = Square::rounded(a + i);
    UNROLL for (int n = 0; n < COLUMNS; n += 16) left.multiply(sum + n / 2, b.below(2 * i).right_operand(n));
  }
}
