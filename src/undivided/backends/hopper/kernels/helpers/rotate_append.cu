// As append.cu, with a rotary embedding of K and Q. The first CTAs append one token each. The others write the rotated
// Q to a contiguous tensor, one piece for each thread.
#include "config.cuh"
#include "helpers/append.cuh"

// Fast math would fuse these as it likes, and flush subnormal numbers.
DEVICE float rounded_product(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}
DEVICE float fused_product_plus(float a, float b, float c) {
  float sum;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(sum) : "f"(a), "f"(b), "f"(c));
  return sum;
}

// (a + ib)(cos + i sin), with the roundings of PyTorch's `mul` and `addcmul`.
DEVICE float real_part(float a, float b, float cos, float sin) {
  return fused_product_plus(-1.0f, rounded_product(b, sin), rounded_product(a, cos));
}
DEVICE float imaginary_part(float a, float b, float cos, float sin) {
  return fused_product_plus(b, cos, rounded_product(a, sin));
}

// The cosines or the sines: a row for each position, and a column for each pair of channels.
struct RotaryTable {
  FIELDS(RotaryTable)

  DEVICE float4 load_four(i64 position, int pair) const {
    i64 index = position * row_stride + pair;
    if (is_f32) return *reinterpret_cast<const float4*>(start + 4 * index);
    uint2 bits = *reinterpret_cast<const uint2*>(start + 2 * index);
    float2 low = widen(bits.x);
    float2 high = widen(bits.y);
    return {low.x, low.y, high.x, high.y};
  }

  DEVICE float2 widen(u32 pair) const {
    return is_f16 ? widen_f16_pair(pair) : float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
};

struct Rotation {
  FIELDS(Rotation)

  DEVICE i64 position(int sequence, int token) const {
    return clamp(load_integer(starts, sequence * start_stride, wide_starts) + token, i64(0), positions - 1);
  }

  // As `load_piece`, but rotated.
  DEVICE uint4 load(const char* row, int channel, i64 position) const {
    if (channel >= 2 * pairs) return load_piece(row, channel);
    return interleaved ? load_neighbours(row, channel, position) : load_half(row, channel, position);
  }

  // Pair i is channels 2i and 2i + 1, so a piece holds four whole pairs.
  DEVICE uint4 load_neighbours(const char* row, int channel, i64 position) const {
    uint4 x = load_piece(row, channel);
    float4 c = cos.load_four(position, channel / 2);
    float4 s = sin.load_four(position, channel / 2);
    auto turned = [](u32 pair, float c, float s) {
      float2 z = widen_pair(pair);
      return round_pair(real_part(z.x, z.y, c, s), imaginary_part(z.x, z.y, c, s));
    };
    return {turned(x.x, c.x, s.x), turned(x.y, c.y, s.y), turned(x.z, c.z, s.z), turned(x.w, c.w, s.w)};
  }

  // Pair i is channels i and i + pairs, so a piece holds the real or the imaginary parts of eight pairs.
  DEVICE uint4 load_half(const char* row, int channel, i64 position) const {
    bool is_real = channel < pairs;
    int pair = is_real ? channel : channel - pairs;
    uint4 a = load_piece(row, pair);
    uint4 b = load_piece(row, pair + pairs);
    float4 c_low = cos.load_four(position, pair), c_high = cos.load_four(position, pair + 4);
    float4 s_low = sin.load_four(position, pair), s_high = sin.load_four(position, pair + 4);
    auto part = [&](float a, float b, float c, float s) {
      return is_real ? real_part(a, b, c, s) : imaginary_part(a, b, c, s);
    };
    auto turned = [&](u32 two_a, u32 two_b, float2 c, float2 s) {
      float2 a = widen_pair(two_a);
      float2 b = widen_pair(two_b);
      return round_pair(part(a.x, b.x, c.x, s.x), part(a.y, b.y, c.y, s.y));
    };
    return {turned(a.x, b.x, {c_low.x, c_low.y}, {s_low.x, s_low.y}),
            turned(a.y, b.y, {c_low.z, c_low.w}, {s_low.z, s_low.w}),
            turned(a.z, b.z, {c_high.x, c_high.y}, {s_high.x, s_high.y}),
            turned(a.w, b.w, {c_high.z, c_high.w}, {s_high.z, s_high.w})};
  }
};

struct RotatedQueries { FIELDS(RotatedQueries) };
struct Arguments { FIELDS(RotateAppendArguments) };

DEVICE void rotate_query(const RotatedQueries& q, const Rotation& rotation, u32 piece) {
  if (piece >= q.pieces) return;
  u32 per_head = q.dim / CHANNELS;
  u32 row = piece / per_head;
  u32 query = row / q.heads;
  int channel = piece % per_head * CHANNELS;
  int head = row % q.heads;
  int token = query % q.tokens;
  int sequence = query / q.tokens;
  i64 position = rotation.position(sequence, q.advance ? token : 0);
  q.out[piece] = rotation.load(q.source.at(sequence, token, head, 0, 2), channel, position);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Arguments arguments) {
  const Rotation& rotation = arguments.rotation;
  await_previous_kernel();
  if (blockIdx.x >= arguments.appending_blocks)
    return rotate_query(arguments.q, rotation, (blockIdx.x - arguments.appending_blocks) * THREADS + threadIdx.x);

  int sequence = blockIdx.x / arguments.append.new_tokens;
  int token = blockIdx.x % arguments.append.new_tokens;
  i64 position = rotation.position(sequence, token);
  auto load_key = [&](const char* row, int channel) { return rotation.load(row, channel, position); };
  append_token(arguments.append, sequence, token, load_key);
}
