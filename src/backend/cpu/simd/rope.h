#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// The norm and RoPE of one head.
template <class Isa>
class Rope : Simd<Isa> {
  using S = Simd<Isa>;
  using typename S::Floats;

 public:
  static void run(const RopeTask& given) {
    const RopeTask task = given;
    const int half = task.width / 2;
    float factor = 1;
    if (task.norm_scale != nullptr) {
      Floats squares{};
      S::for_each_vector(task.width, [&](int i, auto count) {
        const Floats x = S::some_floats(task.head + i, count);
        squares = Isa::fma(x, x, squares);
      });
      factor = 1 / __builtin_sqrtf(S::sum_of(squares) / static_cast<float>(task.width) + task.epsilon);
    }
    S::for_each_vector(half, [&](int i, auto count) {
      const auto normed = [&](int at) {
        const Floats x = S::some_floats(task.head + at, count);
        return task.norm_scale == nullptr ? x : x * factor * S::some_floats(task.norm_scale + at, count);
      };
      Floats a = normed(i);
      Floats b = normed(half + i);
      if (task.rotation != nullptr) {
        const Floats cos = S::some_floats(task.rotation + i, count);
        const Floats sin = S::some_floats(task.rotation + half + i, count);
        const Floats turned = a * cos - b * sin;
        b = b * cos + a * sin;
        a = turned;
      }
      write(task, i, a, count);
      write(task, half + i, b, count);
    });
  }

 private:
  [[gnu::always_inline]] static void write(const RopeTask& task, int index, Floats value, auto count) {
    if (task.as_floats) {
      __builtin_memcpy(static_cast<float*>(task.out) + index, &value, count() * sizeof(float));
    } else {
      const auto rounded = S::narrow(value);
      __builtin_memcpy(static_cast<std::uint16_t*>(task.out) + index, &rounded,
                       count() * sizeof(std::uint16_t));
    }
  }
};

}  // namespace forerun::cpu
