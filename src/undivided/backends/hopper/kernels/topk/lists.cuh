// The keys that each query sees under `indices`, as compact.cu leaves them.
#pragma once
#include "common/ptx.cuh"

struct alignas(8) ListBounds { FIELDS(ListBounds) };

struct ListTable {
  FIELDS(ListTable)

  // `token` counts through the batch.
  DEVICE int list(int token, int kv_head) const { return (has_heads ? kv_head : 0) * queries + token; }

  // A row among all of K's, as its tensor has it.
  DEVICE Place place(u32 row, int kv_head) const { return {int(row % kv_rows), kv_head, int(row / kv_rows)}; }
};
