#include "text/bpe/post_processor.h"

namespace forerun::bpe {
namespace {

void read_template(const Spec& spec, int vocabulary_size, PostProcessor& result) {
  int texts = 0;
  for (const Spec& item : spec["single"].items()) {
    if (const Spec sequence = item["Sequence"]) {
      if (sequence["id"].text() != "A") sequence["id"].refuse("a single text is sequence A");
      ++texts;
      continue;
    }
    const Spec ids = spec["special_tokens"][item["SpecialToken"]["id"].text()]["ids"];
    if (!ids) ids.refuse("a list belongs there");
    for (const Spec& id : ids.items()) {
      if (id.integer() >= vocabulary_size)
        id.refuse("the highest id is " + std::to_string(vocabulary_size - 1));
      (texts == 0 ? result.before : result.after).push_back(id.integer());
    }
  }
  if (texts != 1) spec["single"].refuse("it must hold sequence A exactly once");
}

}  // namespace

PostProcessor::PostProcessor(const Spec& spec, int vocabulary_size) {
  bool has_template = false;
  for (const Spec& step : spec.steps("processors")) {
    const Spec type = step["type"];
    if (type.text() == "ByteLevel") continue;  // it only trims offsets
    if (type.text() != "TemplateProcessing")
      type.refuse("supported are TemplateProcessing, ByteLevel and Sequence");
    if (has_template) type.refuse("only one template is supported");
    has_template = true;
    read_template(step, vocabulary_size, *this);
  }
}

}  // namespace forerun::bpe
