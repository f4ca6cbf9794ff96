// The way from P and dP back to dS, element by element: through dropout and the softmax, and then the softcap.
#pragma once
#include "common/scoring.cuh"

// ---- Dropout and the softmax. `mark` notes in P the choice that draw() makes, and `apply` gives P after dropout.

struct NoDropout {
  template <class Draw> static DEVICE void mark(float*, Draw) {}
  static DEVICE float unmark(float marked) { return marked; }
  static DEVICE float apply(float, float p, const Scoring&) { return p; }
  static DEVICE float ds(float p, float, float dp, float delta) { return p * (dp - delta); }
};

// Marks each P that is dropped by negating it, so that dropout's choice takes no registers.
struct DropoutInSigns {
  template <class Draw> static DEVICE void mark(float* p, Draw draw) {
    draw().for_each([&](int i, bool kept) { p[i] = kept ? p[i] : -p[i]; });
  }
  static DEVICE float unmark(float marked) { return fabsf(marked); }
  static DEVICE float apply(float marked, float p, const Scoring& scoring) {
    return (p + marked) * (scoring.keep_factor / 2);
  }
  static DEVICE float ds(float p, float after_dropout, float dp, float delta) {
    return fmaf(after_dropout, dp, -p * delta);
  }
};

using DropoutGradient = Select<DROPOUT, DropoutInSigns, NoDropout>;

// ---- The softcap

struct NoSoftcap {
  static DEVICE void chain(float&, float) {}
};

// Saturation gives the -inf of a masked score a slope of 0.
struct TanhSoftcap {
  static DEVICE void chain(float& ds, float tanh) { ds *= __saturatef(fmaf(-tanh, tanh, 1)); }
};

// The bias is added after the softcap, so its gradient does not pass through this.
using SoftcapGradient = Select<SOFTCAP, TanhSoftcap, NoSoftcap>;
