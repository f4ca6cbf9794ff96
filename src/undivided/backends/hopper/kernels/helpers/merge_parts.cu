// `undivided.merge`: the mean of the parts' outputs, weighted by exp(LSE), and the LSE of them all. A thread takes
// THREAD_PIECES pieces of 16 bytes of one row. It reads each part once, and keeps the mean of those so far.
#include "config.cuh"
#include "common/ptx.cuh"
#include "helpers/strided.cuh"

constexpr int CHANNELS = 16 / ELEMENT_BYTES;
constexpr int AT_ONCE = 4;  // parts whose loads are in flight together

struct Row { u32 batch, token, head; };

// The outputs or the LSEs.
struct MergedParts {
  FIELDS(MergedParts)

  DEVICE const char* at(int part, Row row, int element_bytes) const {
    return listed[is_stacked ? 0 : part].at(row.batch, row.token, row.head, 0, element_bytes) + part * part_bytes;
  }
};

struct Arguments { FIELDS(MergePartsArguments) };

template <int N> DEVICE void widen(float (&values)[N], uint4 piece) {
  u32 words[] = {piece.x, piece.y, piece.z, piece.w};
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (N == 4) {
      values[i] = __uint_as_float(words[i]);
    } else {
      float2 pair = widen_pair(words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <int N> DEVICE uint4 rounded(const float (&values)[N]) {
  u32 words[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (N == 4) {
      words[i] = __float_as_uint(values[i]);
    } else {
      words[i] = round_pair(values[2 * i], values[2 * i + 1]);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// The total is 0 until a part has keys, and then at least 1. An LSE of NaN passes by the peak, and spoils the total.
struct Mean {
  float values[THREAD_PIECES][CHANNELS] = {};
  float peak = -INFINITY;  // the largest LSE
  float total = 0;  // of exp(LSE - peak)

  DEVICE void add(const uint4 (&pieces)[AT_ONCE][THREAD_PIECES], const float (&lses)[AT_ONCE]) {
    float old_peak = peak;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) peak = fmaxf(peak, lses[i]);
    float reference = peak == -INFINITY ? 0.0f : peak;
    float old_weight = total * expf(old_peak - reference);
    float weights[AT_ONCE];
    total = old_weight;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) total += weights[i] = expf(lses[i] - reference);
    float inverse = total == 0 ? 0.0f : 1 / total;

    UNROLL for (int p = 0; p < THREAD_PIECES; ++p)
      UNROLL for (int c = 0; c < CHANNELS; ++c) values[p][c] *= old_weight * inverse;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (lses[i] == -INFINITY) continue;  // its output may hold NaN
      UNROLL for (int p = 0; p < THREAD_PIECES; ++p) {
        float part[CHANNELS];
        widen(part, pieces[i][p]);
        UNROLL for (int c = 0; c < CHANNELS; ++c) values[p][c] += part[c] * (weights[i] * inverse);
      }
    }
  }

  DEVICE float lse() const { return peak + logf(total); }
};

// From its index in the contiguous output.
DEVICE Row locate(const Arguments& arguments, u32 index) {
  u32 inner = arguments.heads_first ? arguments.tokens : arguments.heads;
  u32 middle = arguments.heads_first ? arguments.heads : arguments.tokens;
  u32 batch = index / inner / middle, in_middle = index / inner % middle, in_inner = index % inner;
  return arguments.heads_first ? Row{batch, in_inner, in_middle} : Row{batch, in_middle, in_inner};
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  u32 thread = blockIdx.x * THREADS + threadIdx.x;
  u32 row_pieces = arguments.dim / CHANNELS;
  u32 row_threads = ceil_div(row_pieces, u32(THREAD_PIECES));
  u32 index = thread / row_threads;
  u32 in_row = thread % row_threads;
  Row row = locate(arguments, index);
  u32 places[THREAD_PIECES];  // in the row. Where that has too few pieces, the last one is read again
  UNROLL for (int p = 0; p < THREAD_PIECES; ++p) places[p] = min(in_row + p * row_threads, row_pieces - 1);
  await_previous_kernel();
  if (index >= arguments.rows) return;

  Mean mean;
  ROLLED for (int first = 0; first < arguments.parts; first += AT_ONCE) {
    uint4 pieces[AT_ONCE][THREAD_PIECES] = {};
    float lses[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      lses[i] = -INFINITY;
      if (first + i >= arguments.parts) continue;
      auto source = reinterpret_cast<const uint4*>(arguments.outs.at(first + i, row, ELEMENT_BYTES));
      UNROLL for (int p = 0; p < THREAD_PIECES; ++p) pieces[i][p] = source[places[p]];
      lses[i] = *reinterpret_cast<const float*>(arguments.lses.at(first + i, row, sizeof(float)));
    }
    mean.add(pieces, lses);
  }
  UNROLL for (int p = 0; p < THREAD_PIECES; ++p) {
    u32 place = in_row + p * row_threads;
    if (place < row_pieces) arguments.out[index * row_pieces + place] = rounded(mean.values[p]);
  }
  if (in_row == 0) arguments.lse[(row.batch * arguments.heads + row.head) * arguments.tokens + row.token] = mean.lse();
}
