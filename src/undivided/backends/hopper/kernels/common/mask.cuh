// A caller's mask, as masked intervals of queries for each key, as a bit for each pair, or as both, and its plan.
// A word of bits stands for MASK_KEY_BLOCK keys.
#pragma once
#include "common/ptx.cuh"

constexpr int CELL = 64;  // the plan says of each cell of 64 x 64 pairs whether any is visible, and whether all are

DEVICE int key_block_of(int key) { return MASK_KEY_BLOCK == 1 ? key : u32(key) / MASK_KEY_BLOCK; }

// The first two axes of a tensor that broadcasts over (batch, heads). Strides count T's.
template <class T> struct PerHead {
  FIELDS(PerHead)

  DEVICE T* of(int batch, int head) const { return data + batch * batch_stride + head * head_stride; }
};

struct Mask {
  FIELDS(Mask)

  // Whether any key of a cell speaks for all of them.
  DEVICE bool has_alike_keys() const { return MASK_KEY_BLOCK % CELL == 0 && intervals_per_key == 0; }

  // For each of some keys, a bit for each query from `first_query` on. A word's bits are valid only up to the next
  // query that is a multiple of 32. Keys and queries beyond the tensors' ends get any answer.
  template <int KEYS, int WORDS>
  DEVICE void read(u32 (&visible)[KEYS][WORDS], int batch, int head, const int (&keys)[KEYS], int first_query,
                   int seq_q, int seq_k) const {
    UNROLL for (int i = 0; i < KEYS * WORDS; ++i) visible[i / WORDS][i % WORDS] = ~0u;
    if (bits.data) {
      UNROLL for (int i = 0; i < KEYS * WORDS; ++i) {
        u32 query = min(first_query + i % WORDS * 32, seq_q - 1);
        int key = key_block_of(min(keys[i / WORDS], seq_k - 1));
        const uint2* word = bits.of(batch, head) + query / CELL * cell_stride + key * key_stride;
        visible[i / WORDS][i % WORDS] = __ldca(&word->x + query / 32 % 2) >> (first_query & 31);
      }
    }
    ROLLED for (int n = 0; n < intervals_per_key; ++n) {
      UNROLL for (int key = 0; key < KEYS; ++key) {
        int2 masked = __ldca(intervals.of(batch, head) + i64(min(keys[key], seq_k - 1)) * intervals_per_key + n);
        int start = max(masked.x, 0) - first_query;
        int end = max(masked.y, 0) - first_query;
        UNROLL for (int word = 0; word < WORDS; ++word)
          visible[key][word] &= low_bits(start - 32 * word) | ~low_bits(end - 32 * word);
      }
    }
  }

  // By a warp: brings what `read` needs for a block into L1. Without that, it outlasts the block's first product.
  template <int QUERIES, int KEYS>
  DEVICE void warm(Place queries, int first_key, int seq_q, int seq_k, u32 scratch) const {
    constexpr int PER_SECTOR = 4;
    int keys = min(KEYS, seq_k - first_key);
    int own = PER_SECTOR * lane_index();
    if (bits.data) {
      const uint2* words =
          bits.of(queries.batch, queries.head) + key_block_of(first_key + min(own, keys - 1)) * key_stride;
      UNROLL for (int query = 0; query < QUERIES; query += CELL)
        warm_sector(words + u32(min(queries.row + query, seq_q - 1)) / CELL * cell_stride, scratch);
    }
    const int2* first = intervals.of(queries.batch, queries.head) + i64(first_key) * intervals_per_key;
    ROLLED for (int n = 0; n < keys * intervals_per_key; n += PER_SECTOR * WARP)
      warm_sector(first + min(n + own, keys * intervals_per_key - 1), scratch);
  }
};

// For tiles of queries, or of keys. A line is 64 of those, and has a bit for each cell along the other axis.
struct MaskPlan {
  FIELDS(MaskPlan)

  DEVICE uint2 word_of_line(int batch, int head, int line, int index) const {
    return cells.of(batch, head)[i64(line) * words + index];
  }

  // Of a whole tile.
  DEVICE uint2 word(int batch, int head, int tile, int index) const {
    const uint2* first = cells.of(batch, head) + i64(2 * tile) * words + index;
    uint2 upper = first[0];
    uint2 lower = first[words];
    return {upper.x | lower.x, upper.y & lower.y};
  }
};
