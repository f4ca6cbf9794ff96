// Masking: sets part of a block of scores to -inf. Bounds and masks become a bit for each of a thread's elements, which
// ptxas turns into predicates seven at a time (R2P), so an element costs about one instruction.
#pragma once
#include "common/mask.cuh"
#include "common/pack_gqa.cuh"

// Within a rectangle of rows and columns, row r sees the columns r + lower <= c < r + upper.
struct Band {
  int lower, upper;
  int first_row, end_row;
  int first_column, end_column;

  DEVICE bool has_row(int row) const { return (first_row <= row) & (row < end_row); }
  DEVICE Band transposed() const { return {1 - upper, 1 - lower, first_column, end_column, first_row, end_row}; }
};

// The blocks of a tile that need no mask.
struct FullBlocks {
  int first, count;
  DEVICE bool has(int block) const { return u32(block - first) < u32(count); }
};

// Those in which all rows of the band see every column.
template <int WIDTH> DEVICE FullBlocks full_blocks(const Band& band) {
  int first = ceil_div(max(band.first_column, band.end_row - 1 + band.lower), WIDTH);
  return {first, max(min(band.end_column, band.first_row + band.upper) / WIDTH - first, 0)};
}

// How many of this thread's columns lie before a column. Not clamped.
DEVICE int own_columns_before(int column) {
  int shifted = column - 2 * (lane_index() % 4);
  return 2 * (shifted >> 3) + min(shifted & 7, 2);
}

// For a bit for each of this thread's columns, in each of its rows.
template <int N> DEVICE void mask_by_bits(float (&scores)[N], const u32 (&visible)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int c = 0; c < N / 2; ++c) {
      float& score = scores[element_at(half, c)];
      score = visible[half] & (1u << c) ? score : -INFINITY;
    }
  }
}

// For the warpgroup's scores that start at a row and column of the tile.
template <int N>
DEVICE void mask_outside_band(float (&scores)[N], const Band band, int first_row, int first_column) {
  UNROLL for (int half = 0; half < 2; ++half) {
    int row = first_row + own_row(half);
    int from = own_columns_before(max(band.first_column, row + band.lower) - first_column);
    int to = own_columns_before(min(band.end_column, row + band.upper) - first_column) * band.has_row(row);
    UNROLL for (int word = 0; word < N / 2; word += 32) {
      u32 visible = low_bits(to - word) & ~low_bits(from - word);
      UNROLL for (int c = word; c < min(word + 32, N / 2); ++c) {
        float& score = scores[element_at(half, c)];
        score = visible & (1u << (c - word)) ? score : -INFINITY;
      }
    }
  }
}

// In each byte, bit i in quad j becomes bit j in quad i.
DEVICE u32 transpose_bits(u32 x) {
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    u32 low = distance == 1 ? 0x55555555 : distance == 2 ? 0x33333333 : 0x0f0f0f0f;
    bool upper = lane_index() & 4 * distance;
    u32 other = __shfl_xor_sync(ALL_LANES, x, 4 * distance);
    u32 kept = upper ? ~low : low;
    x = x & kept | __funnelshift_l(other, other, upper ? 32 - distance : distance) & ~kept;
  }
  return x;
}

// What a mask says about a thread's elements of a block, in whichever order of bits is cheapest to make.
template <int WIDTH, bool BY_KEYS> class MaskBits {
 public:
  // `rows` is the place of the warpgroup's first row, with the mask's own batch index and a query head.
  DEVICE void read(const Mask& mask, Place rows, int first_column, int seq_q, int seq_k) {
    int quad_lane = lane_index() % 4;
    if constexpr (BY_KEYS) {
      int keys[2] = {rows.row + fragment_row(0), rows.row + fragment_row(1)};
      u32 visible[2][WIDTH / 32];
      mask.read(visible, rows.batch, rows.head, keys, first_column, seq_q, seq_k);
      UNROLL for (int half = 0; half < 2; ++half) {
        words[half] = 0;
        UNROLL for (int i = 0; i < WIDTH / 32; ++i)
          words[half] |= (visible[half][i] >> 2 * quad_lane & 0x03030303) << 2 * i;
      }
    } else if constexpr (PACK_GQA > 1) {
      read_for_packed_heads(mask, rows, first_column, seq_q, seq_k);
    } else if (MASK_KEY_BLOCK % CELL == 0 && mask.has_alike_keys()) {
      // A row sees all of a cell or none of it, so the lanes have nothing to trade. A byte belongs to one half.
      constexpr int WORDS = (WIDTH + 63) / 64;
      int keys[WORDS];
      UNROLL for (int i = 0; i < WORDS; ++i) keys[i] = first_column + i * CELL;
      u32 visible[WORDS][1];
      mask.read(visible, rows.batch, rows.head, keys, rows.row + warp_row(), seq_q, seq_k);
      UNROLL for (int i = 0; i < WORDS; ++i) words[i] = (visible[i][0] >> lane_index() / 4 & 0x101) * 0x00ff00ffu;
    } else {
      // Each lane reads the warp's 16 queries of two neighbouring keys, and hands them to the lanes that hold those.
      constexpr int WORDS = (WIDTH + 63) / 64;
      int keys[2 * WORDS];
      UNROLL for (int i = 0; i < 2 * WORDS; ++i) keys[i] = first_column + i / 2 * 64 + 2 * lane_index() + i % 2;
      u32 visible[2 * WORDS][1];
      mask.read(visible, rows.batch, rows.head, keys, rows.row + warp_row(), seq_q, seq_k);
      UNROLL for (int i = 0; i < WORDS; ++i)
        words[i] = transpose_bits(__byte_perm(visible[2 * i][0], visible[2 * i + 1][0], 0x5410));
    }
  }

  DEVICE void apply(float (&scores)[WIDTH / 2]) const {
    if constexpr (PACK_GQA > 1) mask_by_bits(scores, words);
    UNROLL for (int position = 0; PACK_GQA == 1 && position < 64; ++position) {
      int word = position / 32;
      int byte = position / 8 % 4;
      int bit = position % 8;
      int i = BY_KEYS ? element_at(word, bit / 2 * 8 + byte * 2 + bit % 2)
                      : element_at(byte % 2, word * 16 + bit * 2 + byte / 2);
      if (i < WIDTH / 2) scores[i] = words[word] & (1u << position % 32) ? scores[i] : -INFINITY;
    }
  }

 private:
  u32 words[2];

  // The heads share the mask. Each lane reads all the warpgroup's queries of two neighbouring keys, and the lanes that
  // hold those pick their own.
  DEVICE void read_for_packed_heads(const Mask& mask, Place rows, int first_column, int seq_q, int seq_k) {
    constexpr int KEYS = (WIDTH + 63) / 64 * 2, WORDS = 32 % GROUP_SPAN ? 2 : 1;
    int keys[KEYS];
    UNROLL for (int i = 0; i < KEYS; ++i) keys[i] = first_column + i / 2 * 64 + 2 * lane_index() + i % 2;
    u32 visible[KEYS][WORDS];
    mask.read(visible, rows.batch, rows.head, keys, rows.row & ~31, seq_q, seq_k);
    words[0] = words[1] = 0;
    UNROLL for (int c = 0; c < WIDTH / 4; ++c) {
      const auto& of_key = visible[c / 16 * 2 + c % 2];
      u32 queries = from_quad(__funnelshift_r(of_key[0], of_key[WORDS - 1], rows.row), c / 2 % 8);
      UNROLL for (int half = 0; half < 2; ++half) words[half] |= (queries >> own_row(half) % 32 & 1) << c;
    }
  }
};
