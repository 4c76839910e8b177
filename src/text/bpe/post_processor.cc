#include "text/bpe/post_processor.h"

namespace forerun::bpe {
namespace {

Token read_id(const Spec& id, int vocabulary_size) {
  if (id.integer() >= vocabulary_size) id.refuse("the highest id is " + std::to_string(vocabulary_size - 1));
  return id.integer();
}

struct Template {
  std::string sequences;                      // their names in order, such as "AB"
  std::vector<std::vector<Token>> tokens{1};  // before the first sequence, and after each
  int last_type = 0;                          // of the last sequence
};

Template read_template(const Spec& spec, const char* name, int vocabulary_size) {
  Template result;
  for (const Spec& item : spec[name].items()) {
    if (const Spec sequence = item["Sequence"]) {
      result.sequences += sequence["id"].text();
      result.tokens.emplace_back();
      result.last_type = sequence["type_id"] ? sequence["type_id"].integer() : 0;
      continue;
    }
    const Spec ids = spec["special_tokens"][item["SpecialToken"]["id"].text()]["ids"];
    if (!ids) ids.refuse("a list belongs there");
    for (const Spec& id : ids.items()) result.tokens.back().push_back(read_id(id, vocabulary_size));
  }
  return result;
}

TemplateTokens read_templates(const Spec& spec, int vocabulary_size) {
  const Template single = read_template(spec, "single", vocabulary_size);
  if (single.sequences != "A" || single.tokens.size() != 2)
    spec["single"].refuse("it must hold sequence A exactly once");
  const std::vector<Token>& before = single.tokens[0];
  const std::vector<Token>& after = single.tokens[1];
  const Template pair = read_template(spec, "pair", vocabulary_size);
  if (pair.sequences != "AB" || pair.tokens.size() != 3 || pair.tokens[0] != before ||
      pair.tokens[2] != after)
    return {before, after};
  return {before, after, true, pair.tokens[1], pair.last_type};
}

// Its "cls" and "sep" are each a spelling and an id.
TemplateTokens read_bert(const Spec& spec, int vocabulary_size) {
  const auto token = [&](const char* name) -> std::vector<Token> {
    const std::vector<Spec> both = spec[name].items();
    if (both.size() != 2) spec[name].refuse("a token and its id belong there");
    return {read_id(both[1], vocabulary_size)};
  };
  return {token("cls"), token("sep"), true, token("sep"), 1};
}

}  // namespace

TemplateTokens read_post_processor(const Spec& spec, int vocabulary_size) {
  TemplateTokens result;
  bool has_template = false;
  for (const Spec& step : spec.steps("processors")) {
    const Spec type = step["type"];
    if (type.text() == "ByteLevel") continue;  // it only trims offsets
    if (type.text() != "TemplateProcessing" && type.text() != "BertProcessing")
      type.refuse("supported are TemplateProcessing, BertProcessing, ByteLevel and Sequence");
    if (has_template) type.refuse("only one template is supported");
    has_template = true;
    result = (type.text() == "BertProcessing" ? read_bert : read_templates)(step, vocabulary_size);
  }
  return result;
}

}  // namespace forerun::bpe
