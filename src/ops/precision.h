#pragma once

namespace forerun {

// The format in which a back end stores a weight.
// - kInt8 and kInt4 are group-quantised at load: see quantize.h.
// - kW8A8 and kFp8 are bytes and scales, as checkpoints have them. Each row of activations is quantised to
//   the same type by its largest magnitude, except for FP8 on a CPU.
// - kCodes is any other format of codes.h.
enum class Precision { kBf16, kInt8, kInt4, kW8A8, kFp8, kCodes };

}  // namespace forerun
