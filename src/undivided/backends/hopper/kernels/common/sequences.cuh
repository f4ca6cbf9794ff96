// Where each sequence lies, and which keys its queries see. Every value read from memory is clamped to its tensor.
#pragma once
#include "common/ptx.cuh"

struct Batch {
  FIELDS(Batch)

  // Into a (batch, heads, seq_q) array.
  DEVICE i64 query_index(Place at) const { return i64(at.batch * heads + at.head) * seq_q + at.row; }
};

// The rows of a tensor that belong to a sequence, padding included.
struct Span { int first, count; };

// A packed batch has two more sequences, -1 and `sequences`: the rows before its first offset and after its last.
DEVICE Span span_of(const Batch& batch, const int* offsets, int rows, int index) {
  if (!PACKED || (PIECE && !offsets)) return {0, rows};
  int first = 0, end = rows;
  load_if(index >= 0, offsets + index, first);
  load_if(index < batch.sequences, offsets + index + 1, end);
  first = clamp(first, 0, rows);
  return {first, clamp(end, first, rows) - first};
}

// Counting from the spans' first rows, query i < q_length sees max(k_start, i + lower) <= j < min(k_length, i + upper).
struct Sequence {
  int batch;  // the index on the tensors' first axis
  Span queries, keys;
  int q_length = 0, k_start = 0, k_length = 0;
  int lower = 0, upper = 0;
  int offset = 0;  // query i is at position i + offset

  // Without a branch, all that it reads takes one trip to memory.
  DEVICE Sequence(const Batch& all, int index) : batch(PACKED ? 0 : index) {
    bool exists = !PACKED || u32(index) < u32(all.sequences);
    auto read = [&](const int* values, int otherwise) {
      load_if(values && exists, values + index, otherwise);
      return otherwise;
    };
    q_length = read(all.q_lengths, all.seq_q);
    k_length = read(all.kv_lengths, all.seq_k);
    k_start = read(all.kv_starts, 0);
    offset = read(all.q_offsets, all.q_offset);
    queries = span_of(all, all.cu_seqlens_q, all.seq_q, index);
    keys = PIECE ? Span{0, all.seq_k} : span_of(all, all.cu_seqlens_k, all.seq_k, index);
    q_length = clamp(q_length, 0, exists * queries.count);
    k_length = clamp(k_length, 0, exists * keys.count);
    k_start = clamp(k_start, 0, k_length);
    if (!all.q_offsets && all.from_end) offset = k_length - q_length;
    lower = clamp<i64>(offset - all.left, -q_length, k_length);
    upper = clamp<i64>(offset + all.right + 1, -q_length, k_length);
  }
};
