// What the forward and backward kernels both know about a call.
#pragma once
#include "common/mask.cuh"
#include "common/scoring.cuh"
#include "common/tree.cuh"
#include "forward/pages.cuh"
#include "schedule/splits.cuh"
#include "topk/lists.cuh"

struct Call { FIELDS(Call) };
