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
      for_each_vector(task.width, [&](int i, auto count) {
        const Floats x = read(task.head + i, count);
        squares = Isa::fma(x, x, squares);
      });
      factor = 1 / __builtin_sqrtf(S::sum_of(squares) / static_cast<float>(task.width) + task.epsilon);
    }
    for_each_vector(half, [&](int i, auto count) {
      const auto normed = [&](int at) {
        const Floats x = read(task.head + at, count);
        return task.norm_scale == nullptr ? x : x * factor * read(task.norm_scale + at, count);
      };
      Floats a = normed(i);
      Floats b = normed(half + i);
      if (task.rotation != nullptr) {
        const Floats cos = read(task.rotation + i, count);
        const Floats sin = read(task.rotation + half + i, count);
        const Floats turned = a * cos - b * sin;
        b = b * cos + a * sin;
        a = turned;
      }
      write(task, i, a, count);
      write(task, half + i, b, count);
    });
  }

 private:
  // Calls visit(index, count), where count() is a constant for all but the last vector.
  [[gnu::always_inline]] static void for_each_vector(int size, auto visit) {
    int i = 0;
    for (; i + S::kLanes <= size; i += S::kLanes) visit(i, [] { return S::kLanes; });
    if (i < size) visit(i, [&] { return size - i; });
  }

  [[gnu::always_inline]] static Floats read(const float* from, auto count) {
    Floats some{};
    __builtin_memcpy(&some, from, count() * sizeof(float));
    return some;
  }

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
