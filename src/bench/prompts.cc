#include "bench/prompts.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/random.h"
#include "io/fields.h"
#include "io/json_lines.h"
#include "io/request_json.h"
#include "protocol/openai_body.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

constexpr const char* kChatPrompt = "Explain how a refrigerator keeps food cold, step by step.";

constexpr const char* kEditPrompt =
    R"(Rename the variable `total` to `subtotal` in this code, and give the whole code back.

```python
def invoice_lines(orders, tax_rate):
    lines = []
    total = 0
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        if order.discount:
            price = price * (1 - order.discount)
        total = total + price
        lines.append(f"{order.name}: {price:.2f}")
    tax = total * tax_rate
    lines.append(f"Tax: {tax:.2f}")
    lines.append(f"To pay: {total + tax:.2f}")
    return lines
```)";

Request read_line(const Json& line, const SamplingParams& defaults, bool has_template) {
  const std::vector<std::string> turns = read_turns(line, 1);
  if (turns.empty()) return read_openai_body(line, defaults);
  if (!has_template) return {turns[0], defaults};
  return {Chat{Json::array({{{"role", "user"}, {"content", turns[0]}}}).dump()}, defaults};
}

}  // namespace

void read_prompt_lines(const std::string& file, std::optional<int> most,
                       const std::function<void(const Json&)>& add) {
  int count = 0;
  if (file.empty()) {
    for (const auto& [category, prompt] : {std::pair{"chat", kChatPrompt}, {"copy-and-edit", kEditPrompt}}) {
      if (count++ == most) break;
      try {
        add({{"category", category}, {"turns", {prompt}}});
      } catch (const Error& error) {
        fail("the built-in {} prompt does not suit this model, so give --prompts or --max-prompts 0: {}",
             category, error.what());
      }
    }
    return;
  }
  JsonLines lines(file);
  for (auto record = lines.next(); record && count != most; record = lines.next(), ++count) {
    try {
      Json line = record->parse("the line");
      unpack_token_ids(line);
      add(is_batch_line(line) ? line.value("body", Json()) : line);
    } catch (const Error& error) {
      fail("{}, line {}: {}", file, record->line, error.what());
    }
  }
  if (count == 0 && most != 0) fail("{} has no prompts; put one JSON object on each line", file);
}

std::vector<std::string> read_turns(const Json& line, std::size_t most) {
  std::vector<std::string> texts;
  if (!line.contains("turns")) return texts;
  const Json& turns = line["turns"];
  while (texts.empty() || texts.size() < std::min(turns.size(), most)) {
    if (!turns.is_array() || turns.empty() || !turns[texts.size()].is_string())
      Fields(line, "").refuse("turns", "a list of strings");
    texts.push_back(turns[texts.size()].get<std::string>());
  }
  return texts;
}

std::vector<BenchPrompt> load_prompts(const BenchOptions& options, const ModelText& text, int vocabulary,
                                      int max_length) {
  std::vector<BenchPrompt> prompts;
  read_prompt_lines(options.prompt_file, options.max_prompts, [&](const Json& line) {
    const Request request = read_line(line, options.sampling, text.has_chat_template());
    prompts.push_back(
        {Fields(line, "").text("category").value_or("other"),
         make_tokenized_request(text.encode(request.prompt), request.sampling, vocabulary, max_length)});
  });
  return prompts;
}

std::vector<Token> random_prompt(int length, int vocabulary, std::uint64_t seed) {
  std::vector<Token> tokens(length);
  for (int i = 0; i < length; ++i)
    tokens[i] = static_cast<Token>(random_word(random_bits(seed, 0), i) % vocabulary);
  return tokens;
}

}  // namespace forerun
