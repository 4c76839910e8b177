#pragma once

#include "backend/cpu/simd/vectors.h"

namespace forerun::cpu {

// Integer products of a vector of unsigned codes with four signed int8 inputs.
template <class Isa>
struct ByteProducts {
  using S = Simd<Isa>;
  using Words = typename Isa::Words;
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;

  [[gnu::always_inline]] static Words spread(const std::int8_t* four) {
    return Words{} + S::template load<std::uint32_t>(four);
  }

  [[gnu::always_inline]] static Shorts of(Words codes, const std::int8_t* four) {
    const Words x = spread(four);
    if constexpr (requires { Isa::byte_products(codes, x); }) {
      return Isa::byte_products(codes, x);
    } else {
      const auto a = __builtin_bit_cast(Shorts, codes);
      return (a & 0xff) * (__builtin_bit_cast(Shorts, x << 8) >> 8) +
             (a >> 8 & 0xff) * (__builtin_bit_cast(Shorts, x) >> 8);
    }
  }

  [[gnu::always_inline]] static Ints add_neighbours(Shorts sums) {
    if constexpr (requires { Isa::add_neighbours(sums); }) {
      return Isa::add_neighbours(sums);
    } else {
      return (__builtin_bit_cast(Ints, __builtin_bit_cast(Words, sums) << 16) >> 16) +
             (__builtin_bit_cast(Ints, sums) >> 16);
    }
  }

  template <class Sums>
  [[gnu::always_inline]] static void add_to(Sums& sums, Sums more) {
    sums += more;
    if constexpr (requires { Isa::settle(sums); }) Isa::settle(sums);
  }
};

}  // namespace forerun::cpu
