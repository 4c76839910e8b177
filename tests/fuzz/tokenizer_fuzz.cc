// An input that starts with "{" is a tokenizer.json. One that starts with "@" holds the lines of a
// tiktoken.model after its 256 bytes, then from "{" on a tokenizer_config.json. Both are run on a fixed text.
// Any other input is both encoded as text and decoded as ids, by each valid tokenizer among the seeds.
#include "text/tokenizer.h"

#include <openssl/evp.h>

#include <algorithm>
#include <vector>

#include "harness.h"
#include "text/detokenizer.h"
#include "text/utf8.h"

namespace forerun::fuzz {
namespace {

constexpr std::string_view kText = "<s> ab  a's 12,b\n€é e\u0301\u0323İ\uFDFA 한 <x> </s>ab ";

void decode(const Tokenizer& tokenizer, const std::vector<Token>& tokens, bool continues_text) {
  Detokenizer detokenizer(tokenizer, continues_text);
  for (const Token token : tokens) {
    FORERUN_CHECK(is_valid_utf8(detokenizer.push(token)));
    FORERUN_CHECK(is_valid_utf8(detokenizer.peek(1 + token % 7)));
  }
  FORERUN_CHECK(is_valid_utf8(detokenizer.flush()));
}

void exercise(const Tokenizer& tokenizer, std::string_view text) {
  accepts([&] {
    const std::vector<Token> tokens = tokenizer.encode(text, text.size() % 2 == 0);
    for (const Token token : tokens) FORERUN_CHECK(token >= 0 && token < tokenizer.size());
    decode(tokenizer, tokens, false);
  });
  // A model can emit any order of ids, and ids without a token.
  std::vector<Token> ids;
  for (const unsigned char byte : text) ids.push_back(byte % (tokenizer.size() + 1));
  accepts([&] { decode(tokenizer, ids, text.size() % 3 == 0); });
}

std::string tiktoken_lines_of_bytes() {
  std::string lines;
  for (int rank = 0; rank < 256; ++rank) {
    const auto byte = static_cast<unsigned char>(rank);
    unsigned char base64[5];
    EVP_EncodeBlock(base64, &byte, 1);
    lines += fmt::format("{} {}\n", reinterpret_cast<const char*>(base64), rank);
  }
  return lines;
}

void run_tiktoken(std::string_view input) {
  static const Folder folder("tiktoken");
  static const std::string bytes = tiktoken_lines_of_bytes();
  const size_t config = std::min(input.find('{'), input.size());
  folder.write("tiktoken.model", bytes + std::string(input.substr(0, config)));
  folder.write("tokenizer_config.json", input.substr(config));
  accepts([&] {
    if (const std::optional<Tokenizer> tokenizer = Tokenizer::load(folder.path()))
      exercise(*tokenizer, kText);
  });
}

void run(std::string_view input) {
  static const Folder folder("tokenizer");
  static const std::filesystem::path seeds =
      std::filesystem::path(__FILE__).parent_path() / "seeds/tokenizer";
  static const Tokenizer good[] = {Tokenizer(seeds / "byte_level.json"), Tokenizer(seeds / "metaspace.json")};
  if (input.starts_with('{')) {
    accepts([&] { exercise(Tokenizer(folder.write("tokenizer.json", input)), kText); });
  } else if (input.starts_with('@')) {
    run_tiktoken(input.substr(1));
  } else {
    for (const Tokenizer& tokenizer : good) exercise(tokenizer, input);
  }
}

}  // namespace
}  // namespace forerun::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  forerun::fuzz::run(forerun::fuzz::as_text(data, size));
  return 0;
}
