// Shares a call out among the CTAs of a short kernel. A job is a run of heads of one segment of a sequence, which is
// whole tiles of 16 rows for each warp. Most sequences have a single tile.
#pragma once
#include "common/masking.cuh"
#include "common/sequences.cuh"

DEVICE int tile_rows() { return blockDim.x / WARP * WARP_ROWS; }
// Among a tile's rows, the first of this warp's warpgroup, from which `fragment_row` counts.
DEVICE int row_of_group() { return threadIdx.x / WARPGROUP * GROUP_ROWS; }

struct Job {
  int sequence, head;  // the first of its run
  int first, end;     // of its rows
  bool has_queries = true, has_keys = true;
};

// Jobs run through the heads first. In a packed batch, slots come in three runs: the later segments of queries, those
// of keys, and the first segment of each sequence.
struct Jobs {
  FIELDS(Jobs)

  DEVICE Job find(u32 index, const Batch& batch) const {
    int slot = index / runs, head = index % runs * run;
    if (!PACKED) {
      int first = u32(slot) % segments * segment;
      return {int(u32(slot) / segments), head, first, first + segment};
    }
    if (slot >= query_marks + key_marks) return {slot - query_marks - key_marks - 1, head, 0, segment};
    bool of_keys = slot >= query_marks;
    return later_segment(batch, of_keys, (1 + slot - of_keys * query_marks) * segment, head);
  }

 private:
  // The host knows no length. But a mark stands after every `segment` tokens, so each later segment has exactly one
  // on its first row or less than a segment before that.
  DEVICE Job later_segment(const Batch& batch, bool of_keys, int mark, int head) const {
    const int* offsets = of_keys ? batch.cu_seqlens_k : batch.cu_seqlens_q;
    int sequence = -1, start = 0;
    ROLLED for (int step = 1 << highest_bit(batch.sequences + 1); step; step /= 2) {
      int offset = sequence + step <= batch.sequences ? uniform(__ldca(offsets + sequence + step)) : mark + 1;
      if (offset <= mark) sequence += step, start = max(offset, 0);
    }
    int first = ceil_div<u32>(mark - start, segment) * segment;
    return {sequence, head, first, first ? first + segment : 0, !of_keys, of_keys};
  }
};

// The queries that see some key by their positions, as rows, and the keys that those see. Nothing else is loaded.
DEVICE Band band_of(const Sequence& sequence) {
  int first = max(sequence.k_start + 1 - sequence.upper, 0);
  int end = max(min(sequence.q_length, sequence.k_length - sequence.lower), first);
  int first_key = max(sequence.k_start, first + sequence.lower);
  int end_key = max(min(sequence.k_length, end - 1 + sequence.upper), first_key);
  return {sequence.lower, sequence.upper, first, end, first_key, end_key};
}

// The columns that some of a run of rows see, and those that all of them see that are in the band.
struct Reach {
  int first, end;
  int first_full, end_full;
  bool has_padding;

  DEVICE Reach(const Band& band, int row, int rows) {
    int first_row = max(band.first_row, row), end_row = min(band.end_row, row + rows);
    first = max(band.first_column, first_row + band.lower);
    end = end_row > first_row ? min(band.end_column, end_row - 1 + band.upper) : 0;
    if (end <= first) first = end = 0;
    first_full = max(band.first_column, end_row - 1 + band.lower);
    end_full = min(band.end_column, first_row + band.upper);
    has_padding = end_row - first_row < rows;
  }

  // Blocks are as wide as a tile is high, and start at multiples of that.
  DEVICE int first_block() const { return first < tile_rows() ? 0 : u32(first) / tile_rows() * tile_rows(); }
  // The steps of 16 columns that these rows take in a block.
  DEVICE int first_step(int block) const { return max(block, first / WARP_ROWS * WARP_ROWS); }
  DEVICE int end_of_steps(int block) const { return min(block + tile_rows(), ceil_div(end, WARP_ROWS) * WARP_ROWS); }
  DEVICE bool is_full(int column, int width) const { return (first_full <= column) & (column + width <= end_full); }
};

// Like `Sequence`, in uniform registers.
DEVICE Sequence uniform_sequence(const Batch& batch, int index) {
  Sequence sequence(batch, index);
  auto agree = [](auto&... values) { ((values = uniform(values)), ...); };
  agree(sequence.q_length, sequence.k_start, sequence.k_length, sequence.lower, sequence.upper, sequence.offset);
  if (PACKED) agree(sequence.queries.first, sequence.queries.count, sequence.keys.first, sequence.keys.count);
  return sequence;
}

// Whether any of a warp's rows from `row` lies between `first` and `end`.
DEVICE bool meets(int row, int first, int end) { return (row < end) & (first < row + WARP_ROWS); }
