// A tensor with any strides, but for the channels of a row.
#pragma once
#include "common/ptx.cuh"

struct Strided {
  FIELDS(Strided)

  DEVICE char* at(i64 outer, i64 row, int head, int channel, int element_bytes) const {
    return start + (outer * outer_stride + row * row_stride + head * head_stride + channel) * element_bytes;
  }
};
