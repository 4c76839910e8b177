#include "text/bpe/vocabulary.h"

#include <algorithm>

#include "base/fail.h"

namespace forerun::bpe {
namespace {

size_t hash(std::string_view spelling) { return std::hash<std::string_view>{}(spelling); }

}  // namespace

Vocabulary::Vocabulary(StringList spellings, std::vector<Token> ids)
    : spellings_(std::move(spellings)),
      ids_(std::move(ids)),
      entry_of_id_(ids_.empty() ? 0 : std::ranges::max(ids_) + 1, HashIndex::kAbsent),
      entry_of_spelling_(ids_.size()) {
  for (int entry = 0; entry < count(); ++entry) {
    const std::string_view text = spellings_[entry];
    if (find(text)) fail("model.vocab lists \"{}\" twice", text);
    if (const auto other = spelling(ids_[entry])) {
      fail("model.vocab gives id {} to both \"{}\" and \"{}\"", ids_[entry], *other, text);
    }
    entry_of_id_[ids_[entry]] = entry;
    entry_of_spelling_.set(hash(text), [](int) { return false; }, entry);
  }
}

std::optional<Token> Vocabulary::find(std::string_view spelling) const {
  const int entry = entry_of_spelling_.find(hash(spelling), [&](int i) { return spellings_[i] == spelling; });
  if (entry == HashIndex::kAbsent) return std::nullopt;
  return ids_[entry];
}

std::optional<std::string_view> Vocabulary::spelling(Token id) const {
  if (id < 0 || id >= end() || entry_of_id_[id] == HashIndex::kAbsent) return std::nullopt;
  return spellings_[entry_of_id_[id]];
}

}  // namespace forerun::bpe
