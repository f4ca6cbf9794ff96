// Hides part of a block of scores. Bounds become a bit for each of a thread's columns, which ptxas turns into
// predicates seven at a time (R2P), so an element costs about one instruction.
#pragma once
#include "matrix.cuh"

// Within a rectangle of rows and columns, row r sees the columns r + lower <= c < r + upper.
struct Band {
  int lower, upper;
  int first_row, end_row;
  int first_column, end_column;

  DEVICE bool has_row(int row) const { return (first_row <= row) & (row < end_row); }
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

// Sets what the band hides to `hidden`, in the warpgroup's scores that start at a row and column of the tile.
template <int N> DEVICE void hide(float (&scores)[N], const Band band, int first_row, int first_column, float hidden) {
  UNROLL for (int half = 0; half < 2; ++half) {
    int row = first_row + fragment_row(half);
    int from = own_columns_before(max(band.first_column, row + band.lower) - first_column);
    int to = own_columns_before(min(band.end_column, row + band.upper) - first_column) * band.has_row(row);
    UNROLL for (int word = 0; word < N / 2; word += 32) {
      u32 visible = low_bits(to - word) & ~low_bits(from - word);
      UNROLL for (int c = word; c < min(word + 32, N / 2); ++c) {
        float& score = scores[c / 2 * 4 + 2 * half + c % 2];
        score = visible & (1u << (c - word)) ? score : hidden;
      }
    }
  }
}
