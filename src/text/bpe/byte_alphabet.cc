#include "text/bpe/byte_alphabet.h"

#include <array>

#include "text/bpe/characters.h"
#include "text/utf8.h"

namespace forerun::bpe {
namespace {

// A visible Latin-1 byte stands for itself. The other 68 take the code points from 256 on, in order.
struct Alphabet {
  std::array<char32_t, 256> letter_of{};
  std::array<int, 256 + 68> byte_of{};  // -1 for a code point that is no letter

  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letter_of[byte] = visible ? byte : spare++;
      byte_of[letter_of[byte]] = byte;
    }
  }
};

constexpr Alphabet kAlphabet;

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_utf8(spelling, kAlphabet.letter_of[static_cast<unsigned char>(byte)]);
  return spelling;
}

std::optional<std::string> read_spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (size_t offset = 0; offset < spelling.size();) {
    const auto [code, size] = character_at(spelling, offset);
    if (code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kAlphabet.byte_of[code]);
    offset += size;
  }
  return bytes;
}

}  // namespace forerun::bpe
