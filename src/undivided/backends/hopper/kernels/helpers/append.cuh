// Writes one new token of K and V into their caches. A thread takes eight channels at a time, which are a piece.
// With QUANTIZE the caches hold e4m3.
#pragma once
#include "common/ptx.cuh"
#include "helpers/strided.cuh"

constexpr int CHANNELS = 8;

struct AppendSide { FIELDS(AppendSide) };
struct AppendArguments { FIELDS(AppendArguments) };

DEVICE uint4 load_piece(const char* row, int channel) { return *reinterpret_cast<const uint4*>(row + 2 * channel); }

// Of int64 if `wide`, and otherwise of int32.
DEVICE i64 load_integer(const void* integers, i64 index, bool wide) {
  return wide ? static_cast<const i64*>(integers)[index] : static_cast<const int*>(integers)[index];
}

// Four channels. Fast math would make a plain division approximate, and then some values would round the other way.
DEVICE u32 quantize(u32 low_pair, u32 high_pair, float factor) {
  float2 low = widen_pair(low_pair);
  float2 high = widen_pair(high_pair);
  auto scaled = [&](float x) { return __fdiv_rn(x, factor); };
  return round_to_fp8(scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y));
}

template <class Load>
DEVICE void write(const AppendSide& side, int piece, int sequence, int token, i64 page, i64 slot, Load load) {
  int per_head = int(side.dim) / CHANNELS;
  int head = piece / per_head;
  int channel = piece % per_head * CHANNELS;
  uint4 values = load(side.source.at(sequence, token, head, 0, 2), channel);
  if constexpr (QUANTIZE) {
    i64 index = i64(sequence) * side.factor_sequence_stride + head * side.factor_head_stride;
    float factor = side.factors ? side.factors[index] : 1.0f;
    uint2 bytes = {quantize(values.x, values.y, factor), quantize(values.z, values.w, factor)};
    *reinterpret_cast<uint2*>(side.cache.at(page, slot, head, channel, 1)) = bytes;
  } else {
    *reinterpret_cast<uint4*>(side.cache.at(page, slot, head, channel, 2)) = values;
  }
}

// By a whole CTA. That of a sequence's first token also writes the new length. `load_key` is like `load_piece`.
template <class Load>
DEVICE void append_token(const AppendArguments& arguments, int sequence, int token, Load load_key) {
  i64 start = load_integer(arguments.starts, sequence, arguments.wide_starts);
  if (arguments.lengths && token == 0 && threadIdx.x == 0)
    arguments.lengths[sequence] = int(min(max(start, i64(0)) + arguments.new_tokens, arguments.capacity));
  i64 place = start + token;
  if (place < 0 || place >= arguments.capacity) return;
  i64 page = place / arguments.page_size;
  i64 slot = place - page * arguments.page_size;
  if (arguments.block_table) {
    page = arguments.block_table[sequence * arguments.most_pages + page];
  } else if (arguments.lengths) {
    page = sequence;
  }
  if (page < 0 || page >= arguments.pages) return;

  int k_pieces = arguments.heads * int(arguments.k.dim) / CHANNELS;
  int v_pieces = arguments.heads * int(arguments.v.dim) / CHANNELS;
  for (int piece = threadIdx.x; piece < k_pieces + v_pieces; piece += THREADS) {
    if (piece < k_pieces) {
      write(arguments.k, piece, sequence, token, page, slot, load_key);
    } else {
      write(arguments.v, piece - k_pieces, sequence, token, page, slot, load_piece);
    }
  }
}
