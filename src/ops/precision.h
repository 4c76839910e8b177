#pragma once

namespace forerun {

// What a back end keeps of each weight. kInt8 and kInt4 are codes in groups, rounded at load: see quantize.h.
// kW8A8 and kFp8 are bytes with their scales, as checkpoints have them. For those, each row of activations is
// rounded to the same type by its largest magnitude, except that a CPU leaves it as it is for FP8. kCodes is
// any other format of codes.h. CUDA multiplies those in MXFP4 with kernels of their own, which kFloat4 names.
enum class Precision { kBf16, kInt8, kInt4, kW8A8, kFp8, kCodes, kFloat4 };

}  // namespace forerun
