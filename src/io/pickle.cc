#include "io/pickle.h"

#include <map>
#include <utility>

#include "base/fail.h"

namespace forerun {
namespace {

using Kind = PickleValue::Kind;
using Indices = std::vector<std::size_t>;

constexpr std::string_view kOrderedDict = "collections.OrderedDict";

enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kInt4 = 'J',
  kUnsigned1 = 'K',
  kUnsigned2 = 'M',
  kNone = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kText4 = 'X',
  kBuild = 'b',
  kGlobal = 'c',
  kGet1 = 'h',
  kGet4 = 'j',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong = 0x8a,
  kText1 = 0x8c,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class Parser {
 public:
  Parser(std::string_view bytes, const std::set<std::string>& allowed, std::string_view source)
      : rest_(bytes), allowed_(allowed), source_(source) {}

  Pickle parse() && {
    for (Opcode opcode; (opcode = static_cast<Opcode>(read_unsigned(1))) != Opcode::kStop;) apply(opcode);
    const std::size_t root = pop();
    return {std::move(values_), root};
  }

 private:
  void apply(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProtocol:
        return skip(1);
      case Opcode::kFrame:
        return skip(8);
      case Opcode::kMark:
        return marks_.push_back(stack_.size());
      case Opcode::kNone:
        return push({});
      case Opcode::kFalse:
        return push_integer(0);
      case Opcode::kTrue:
        return push_integer(1);
      case Opcode::kUnsigned1:
        return push_integer(read_unsigned(1));
      case Opcode::kUnsigned2:
        return push_integer(read_unsigned(2));
      case Opcode::kInt4:
        return push_integer(read_signed(4));
      case Opcode::kLong:
        return push_integer(read_signed(read_unsigned(1)));
      case Opcode::kText1:
        return push_text(read_unsigned(1));
      case Opcode::kText4:
        return push_text(read_unsigned(4));
      case Opcode::kEmptyTuple:
        return push({.kind = Kind::kTuple});
      case Opcode::kTuple1:
        return push({.kind = Kind::kTuple, .items = pop(1)});
      case Opcode::kTuple2:
        return push({.kind = Kind::kTuple, .items = pop(2)});
      case Opcode::kTuple3:
        return push({.kind = Kind::kTuple, .items = pop(3)});
      case Opcode::kTuple:
        return push({.kind = Kind::kTuple, .items = pop_to_mark()});
      case Opcode::kEmptyDict:
        return push({.kind = Kind::kDict});
      case Opcode::kSetItem:
        return set_items(pop(2));
      case Opcode::kSetItems:
        return set_items(pop_to_mark());
      case Opcode::kPut1:
        return remember(read_unsigned(1));
      case Opcode::kPut4:
        return remember(read_unsigned(4));
      case Opcode::kMemoize:
        return remember(memo_.size());
      case Opcode::kGet1:
        return recall(read_unsigned(1));
      case Opcode::kGet4:
        return recall(read_unsigned(4));
      case Opcode::kPersistentId:
        return push({.kind = Kind::kPersistentId, .items = pop(1)});
      case Opcode::kReduce:
        return push_call(pop(2));
      case Opcode::kGlobal: {
        const std::string_view module = read_line();
        return push_global(module, read_line());
      }
      case Opcode::kStackGlobal: {
        const Indices names = pop(2);
        return push_global(values_[names[0]].text, values_[names[1]].text);
      }
      case Opcode::kBuild:
        pop();
        if (values_[top()].kind != Kind::kDict) refuse("sets attributes of something other than a dict");
        return;
      default:
        refuse(fmt::format("has the unsupported opcode {:#04x}", static_cast<int>(opcode)));
    }
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    fail("{} is not a plain dict of tensors: its pickle {}; use a safetensors copy of the weights", source_,
         reason);
  }

  std::string_view read(std::size_t count) {
    if (count > rest_.size()) refuse("ends early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  void skip(std::size_t count) { read(count); }

  std::string_view read_line() {
    const std::string_view line = read(rest_.find('\n'));
    skip(1);
    return line;
  }

  std::uint64_t read_unsigned(std::size_t width) {
    if (width > 8) refuse("has an integer beyond 64 bits");
    const std::string_view digits = read(width);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < width; ++i)
      value |= std::uint64_t{static_cast<std::uint8_t>(digits[i])} << 8 * i;
    return value;
  }

  std::int64_t read_signed(std::size_t width) {
    if (width == 0) return 0;
    const std::uint64_t value = read_unsigned(width);
    const std::size_t spare = 64 - 8 * width;
    return static_cast<std::int64_t>(value << spare) >> spare;
  }

  // Requires `count` values on the stack above the newest MARK.
  void need(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count)
      refuse("uses a value that is not there");
  }

  std::size_t top() const {
    need(1);
    return stack_.back();
  }

  // Returns the values in the order in which they were pushed.
  Indices pop(std::size_t count) {
    need(count);
    Indices indices(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return indices;
  }

  std::size_t pop() { return pop(1)[0]; }

  Indices pop_to_mark() {
    if (marks_.empty()) refuse("closes a group that is not open");
    Indices indices = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return indices;
  }

  void push(PickleValue value) {
    stack_.push_back(values_.size());
    values_.push_back(std::move(value));
  }

  void push_integer(std::int64_t value) { push({.kind = Kind::kInteger, .integer = value}); }
  void push_text(std::size_t length) { push({.kind = Kind::kText, .text = std::string(read(length))}); }

  void push_global(std::string_view module, std::string_view name) {
    std::string global = fmt::format("{}.{}", module, name);
    if (global != kOrderedDict && !allowed_.contains(global))
      refuse(fmt::format("names {:.100}, which is not allowed", global));
    push({.kind = Kind::kGlobal, .text = std::move(global)});
  }

  void push_call(Indices parts) {
    const PickleValue &callee = values_[parts[0]], &arguments = values_[parts[1]];
    if (callee.kind != Kind::kGlobal || arguments.kind != Kind::kTuple) refuse("has a malformed call");
    if (callee.text != kOrderedDict) return push({.kind = Kind::kCall, .items = std::move(parts)});
    if (!arguments.items.empty()) refuse("gives arguments to an OrderedDict");
    push({.kind = Kind::kDict});
  }

  void set_items(const Indices& pairs) {
    PickleValue& dict = values_[top()];
    if (dict.kind != Kind::kDict || pairs.size() % 2 != 0) refuse("has a malformed dict");
    dict.items.insert(dict.items.end(), pairs.begin(), pairs.end());
  }

  void remember(std::size_t key) { memo_[key] = top(); }

  void recall(std::size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) refuse("recalls a value that it did not store");
    stack_.push_back(found->second);
  }

  std::string_view rest_;
  const std::set<std::string>& allowed_;
  std::string_view source_;
  std::vector<PickleValue> values_;
  Indices stack_;
  std::vector<std::size_t> marks_;  // the stack's height at each open MARK
  std::map<std::size_t, std::size_t> memo_;
};

}  // namespace

Pickle parse_pickle(std::string_view bytes, const std::set<std::string>& allowed, std::string_view source) {
  return Parser(bytes, allowed, source).parse();
}

}  // namespace forerun
