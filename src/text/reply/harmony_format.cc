#include "base/fail.h"
#include "text/reply/format.h"
#include "text/reply/harmony.h"

namespace forerun::harmony {
namespace {

Json header_end() { return pattern(R"(( json| ?<\|constrain\|>json)?<\|message\|>)"); }

// An answer has at most one call, since <|call|> is an EOS token.
Json call_format(const Demands& demands) {
  const Json channel = in_turn({literal(kChannel), pattern("commentary|analysis")});
  std::vector<Json> calls;
  calls.reserve(demands.calls.size());
  for (const Demands::Call& call : demands.calls) {
    const Json recipient = literal(fmt::format(" {}{}", kToFunction, call.name));
    calls.push_back(in_turn({one_of({in_turn({channel, recipient}), in_turn({recipient, channel})}),
                             header_end(), call.arguments}));
  }
  return one_of(calls);
}

}  // namespace

Json answer_format(const ReplyRules& rules, const Demands& demands) {
  const Json text = text_without({std::begin(kBreaks), std::end(kBreaks)});
  const Json next = literal(fmt::format("{}{}assistant", kEnd, kStart));
  const bool is_free = !demands.must_call && demands.content.is_null();
  const bool is_in_final = rules.thinking == Thinking::kNever;
  const Json preamble = maybe(in_turn({literal("<|channel|>commentary<|message|>"), text, next}));

  std::vector<Json> endings;
  if (!demands.calls.empty()) {
    const Json call = call_format(demands);
    // A preamble counts as content, so with a response format it is allowed only before a call.
    if (is_in_final) {
      endings.push_back(is_free ? in_turn({text, next, call}) : in_turn({next, call}));
    } else {
      endings.push_back(is_free ? call : in_turn({preamble, call}));
    }
  }
  if (!demands.must_call) {
    const Json& content = is_free ? text : demands.content;
    endings.push_back(is_in_final ? content : in_turn({literal("<|channel|>final"), header_end(), content}));
  }
  if (is_in_final) return one_of(endings);

  std::vector<Json> messages{rules.thinking == Thinking::kIsOpen
                                 ? in_turn({text, next})
                                 : maybe(in_turn({literal(kAnalysis), text, next}))};
  if (is_free) messages.push_back(preamble);
  messages.push_back(one_of(endings));
  return in_turn(messages);
}

}  // namespace forerun::harmony
