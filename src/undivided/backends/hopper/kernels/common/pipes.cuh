// Rings of buffers in shared memory, which producer warps fill and consumer warpgroups read.
#pragma once
#include "common/matrix.cuh"

// An array that may be empty, for the buffers that only some kernels have.
template <class T, int COUNT> struct Array {
  T items[COUNT];
  DEVICE T& operator[](int i) { return items[i]; }
};
template <class T> struct Array<T, 0> { __device__ T& operator[](int); };

// A position in a ring.
template <int SLOTS> struct Ring {
  u32 slot = 0;
  u32 phase = 0;

  static DEVICE Ring at(u32 count) { return {count % SLOTS, count / SLOTS}; }
  DEVICE void advance() {
    if (++slot < SLOTS) return;
    slot = 0;
    phase ^= 1;
  }
};

// A ring's barriers. `full` ends a phase when a buffer is loaded, `free` when its readers are done with it.
template <int SLOTS> struct Pipe {
  Barrier full[SLOTS], free[SLOTS];

  DEVICE void init(int writers, int reading_groups) {
    UNROLL for (int i = 0; i < SLOTS; ++i) {
      full[i].init(writers);
      free[i].init(reading_groups * WARPGROUP / WARP);
    }
  }
  DEVICE void await_full(Ring<SLOTS> ring) { full[ring.slot].wait(ring.phase); }
  // For a reader that has the buffer. ptxas 13.0 moves a wait for products ahead of the work that should fill it, but
  // not past this loop, which ends at once.
  DEVICE void hold_order(Ring<SLOTS> ring) { await_full(ring); }
  DEVICE void await_free(Ring<SLOTS> ring) { free[ring.slot].wait(ring.phase - 1); }
  DEVICE void release(Ring<SLOTS> ring, bool really = true) { free[ring.slot].arrive(really); }
};

// Loads rows of which only those from `first` to `end` belong to the sequence, and zeroes the others: TMA clips only
// at the end of a tensor, and even a probability of 0 lets a NaN through. One warp uses it, with a barrier of its own.
struct CleanLoader {
  Barrier& landed;
  const int tensor_rows;
  u32 phase = 0;

  template <class Target>
  DEVICE void load(Target& matrix, const TensorMap& map, Place at, int first, int end, Barrier& full) {
    load_by([&](Barrier& barrier) { matrix.load(map, at, barrier); }, matrix, at.row, first, end, full);
  }

  // Likewise, with `start(barrier)` to start the copy of the rows from `row`.
  template <class Start, int ROWS, int COLUMNS>
  DEVICE void load_by(Start start, Matrix<ROWS, COLUMNS>& matrix, int row, int first, int end, Barrier& full) {
    bool dirty = uniform(first > 0 || (end < ROWS && row + end < tensor_rows));
    start(dirty ? landed : full);
    if (!dirty) return;
    landed.wait(phase++);
    matrix.zero_rows(0, min(first, ROWS));
    matrix.zero_rows(max(end, 0), ROWS);
    full.arrive();
  }
};

// Ping-pong scheduling: consumer warpgroups issue their products in turn, so that one's exponentials overlap another's
// products. Each calls `open` once, and then issues between `await` and `pass`. `meet` is a barrier for them all.
template <int GROUPS> struct PingPong {
  const int group;

  DEVICE void open() const { if (group == GROUPS - 1) pass(); }
  // Named barrier 0 is __syncthreads.
  DEVICE void await() const { if (GROUPS > 1) named_sync(1 + group, 2 * WARPGROUP); }
  DEVICE void pass() const { if (GROUPS > 1) named_arrive(1 + (group + 1) % GROUPS, 2 * WARPGROUP); }
  DEVICE void meet() const { named_sync(1 + GROUPS, GROUPS * WARPGROUP); }
};
