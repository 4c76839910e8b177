// An input that starts with "{" is a tokenizer.json, which is run on a fixed text. Any other is both encoded
// as text and decoded as ids, by each valid tokenizer among the seeds.
#include "text/tokenizer.h"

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

void run(std::string_view input) {
  static const Folder folder("tokenizer");
  static const std::filesystem::path seeds =
      std::filesystem::path(__FILE__).parent_path() / "seeds/tokenizer";
  static const Tokenizer good[] = {Tokenizer(seeds / "byte_level.json"), Tokenizer(seeds / "metaspace.json")};
  if (input.starts_with('{')) {
    accepts([&] { exercise(Tokenizer(folder.write("tokenizer.json", input)), kText); });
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
