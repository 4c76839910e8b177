#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/harmony.h"

namespace forerun {
namespace {

Json header_end() { return pattern(R"(( json| ?<\|constrain\|>json)?<\|message\|>)"); }

// An answer has at most one call, since <|call|> is an EOS token.
Json harmony_call_format(const ReplySpec& spec) {
  using namespace harmony;
  const Json channel = sequence({literal(kChannel), pattern("commentary|analysis")});
  std::vector<Json> calls;
  calls.reserve(spec.calls.size());
  for (const ReplySpec::Call& call : spec.calls) {
    const Json recipient = literal(fmt::format(" {}{}", kToFunction, call.name));
    calls.push_back(sequence({one_of({sequence({channel, recipient}), sequence({recipient, channel})}),
                              header_end(), call.arguments}));
  }
  return one_of(calls);
}

}  // namespace

Json harmony_format(const ReplyRules& rules, const ReplySpec& spec) {
  using namespace harmony;
  const Json text = text_without({std::begin(kBreaks), std::end(kBreaks)});
  const Json next = literal(fmt::format("{}{}assistant", kEnd, kStart));
  const bool is_free = !spec.must_call && spec.content.is_null();
  const bool is_in_final = rules.thinking == Thinking::kNever;
  const Json preamble = maybe(sequence({literal("<|channel|>commentary<|message|>"), text, next}));

  std::vector<Json> endings;
  if (!spec.calls.empty()) {
    const Json call = harmony_call_format(spec);
    // A preamble counts as content, so with a response format it is allowed only before a call.
    if (is_in_final) {
      endings.push_back(is_free ? sequence({text, next, call}) : sequence({next, call}));
    } else {
      endings.push_back(is_free ? call : sequence({preamble, call}));
    }
  }
  if (!spec.must_call) {
    const Json& content = is_free ? text : spec.content;
    endings.push_back(is_in_final ? content : sequence({literal("<|channel|>final"), header_end(), content}));
  }
  if (is_in_final) return one_of(endings);

  std::vector<Json> messages{rules.thinking == Thinking::kIsOpen
                                 ? sequence({text, next})
                                 : maybe(sequence({literal(kAnalysis), text, next}))};
  if (is_free) messages.push_back(preamble);
  messages.push_back(one_of(endings));
  return sequence(messages);
}

}  // namespace forerun
