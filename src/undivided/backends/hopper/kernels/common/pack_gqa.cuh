// What a warpgroup's 64 rows stand for. Usually they are 64 rows of one head. With few queries, PACK_GQA query heads
// of a KV head share them, and so one pass over the keys: GROUP_SPAN queries of the first head, then of the next.
// With INDEXED each query has keys of its own, so there is only one.
#pragma once
#include "common/matrix.cuh"

constexpr int GROUP_SPAN = INDEXED ? 1 : GROUP_ROWS / PACK_GQA;

// Of one half of this thread's elements, counted from the warpgroup's first. A row left over is beyond every sequence.
DEVICE int own_row(int half) {
  constexpr int BEYOND = 1 << 30;
  if (GROUP_SPAN == GROUP_ROWS) return fragment_row(half);
  return fragment_row(half) < PACK_GQA * GROUP_SPAN ? u32(fragment_row(half)) % GROUP_SPAN : BEYOND;
}
DEVICE int own_head(int half) { return PACK_GQA == 1 ? 0 : min(u32(fragment_row(half)) / GROUP_SPAN, PACK_GQA - 1); }

// Where this thread's two rows go, if the warpgroup's start at `first` and `count` of them exist for each head.
DEVICE OwnRows own_rows(Place first, int count) {
  OwnRows rows;
  UNROLL for (int half = 0; half < 2; ++half) {
    rows.at[half] = {first.row + own_row(half), first.head + own_head(half), first.batch};
    rows.exists[half] = own_row(half) < count;
  }
  return rows;
}
