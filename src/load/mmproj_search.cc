#include "load/mmproj_search.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "base/fail.h"
#include "io/gguf/mmproj.h"
#include "io/gguf/names.h"

namespace forerun {
namespace {

// What a file's name and its general.name say about the model that it comes from.
struct Origin {
  Origin(const std::string& name, const gguf::File& file)
      : words(gguf::model_words_of_file(name)),
        title(gguf::model_words(std::string(string_at(file.metadata().json(), "general.name")))) {}

  bool operator==(const Origin&) const = default;

  gguf::Words words, title;
};

// Whether each word of `part` is in `whole`. So mmproj-F16.gguf, which has none, may be any model's.
bool may_name(const gguf::Words& part, const gguf::Words& whole) {
  return std::ranges::all_of(part,
                             [&](const std::string& word) { return std::ranges::count(whole, word) > 0; });
}

// Publishers split names differently, as in Qwen3VL and Qwen3-VL.
bool same_name(const gguf::Words& a, const gguf::Words& b) {
  return !a.empty() && fmt::format("{}", fmt::join(a, "")) == fmt::format("{}", fmt::join(b, ""));
}

class MmprojSearch {
 public:
  explicit MmprojSearch(Source& source)
      : source_(source), model_(source.complete()), origin_(model_.name(), model_) {}

  // Returns the name of the model's mmproj file, or an empty one.
  std::string choose(const Notify& notify) {
    near_ = source_.neighbours();
    // A file with the model's name comes first. Then a cached one saves a download, whatever its precision.
    std::multimap<std::pair<bool, bool>, std::string> ranked;
    for (const std::string& name : gguf::mmprojs_among(near_.names)) {
      const bool is_named = same_name(gguf::model_words_of_file(name), origin_.words);
      ranked.emplace(std::pair(!is_named, !near_.on_disk.contains(name)), name);
    }
    for (const auto& [rank, name] : ranked) {
      if (is_surely_own(name)) return name;
    }
    if (!fitting_.empty() && is_only_pair()) return fitting_[0].first;
    explain(notify);
    return "";
  }

 private:
  // Whether the file surely belongs to this model. Otherwise it is recorded in `fitting_` or `refusals_`.
  bool is_surely_own(const std::string& name) {
    const std::filesystem::path header = source_.neighbour_header(name);
    try {
      const Origin origin(name, gguf::Mmproj(header, model_).file());
      if (same_name(origin.words, origin_.words)) return true;
      if (may_name(origin.words, origin_.words) && same_name(origin.title, origin_.title)) return true;
      fitting_.emplace_back(name, origin);
    } catch (const Error& error) {
      std::string reason = error.what();
      if (reason.starts_with(header.string())) reason.replace(0, header.string().size(), name);
      refusals_.push_back(std::move(reason));
    }
    return false;
  }

  // Whether all fitting files are one tower, and no other model here fits it.
  bool is_only_pair() {
    const auto& [name, origin] = fitting_[0];
    if (std::ranges::count(fitting_, origin, &decltype(fitting_)::value_type::second) < std::ssize(fitting_))
      return false;
    // A repository's publisher has put its files together, while a folder may hold any downloads.
    const bool names_another =
        !may_name(origin.words, origin_.words) || (!origin.title.empty() && !origin_.title.empty());
    if (names_another && source_.commit().empty()) return false;
    std::set seen{origin_.words};
    return std::ranges::none_of(gguf::models_among(near_.names), [&](const std::string& other) {
      return gguf::drafter_kind(other).empty() && seen.insert(gguf::model_words_of_file(other)).second &&
             fits(name, other);
    });
  }

  bool fits(const std::string& mmproj, const std::string& other) {
    const std::filesystem::path tower = source_.neighbour_header(mmproj);
    const std::filesystem::path text = source_.neighbour_header(other);
    try {
      const gguf::Mmproj pair(tower, gguf::File(text));
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void explain(const Notify& notify) const {
    std::vector<std::string> names;
    names.reserve(fitting_.size());
    for (const auto& entry : fitting_) names.push_back(entry.first);
    if (!names.empty()) {
      notify(
          fmt::format("images are off, since {} may belong to another model; name this model's file with "
                      "--mmproj, or add --no-mmproj",
                      fmt::join(names, " and ")));
    } else if (!refusals_.empty()) {
      notify(fmt::format("images are off, since no mmproj file fits; --no-mmproj skips the search: {}{}",
                         refusals_[0],
                         refusals_.size() > 1 ? fmt::format(" (and {} more)", refusals_.size() - 1) : ""));
    } else if (!near_.is_whole && gguf::expects_mmproj(model_)) {
      notify(
          "images are off, since the cache has no mmproj file and the hub cannot be asked for one; "
          "name one with --mmproj, or add --no-mmproj");
    }
  }

  Source& source_;
  gguf::File model_;
  Origin origin_;
  Source::Neighbours near_;
  std::vector<std::pair<std::string, Origin>> fitting_;
  std::vector<std::string> refusals_;
};

}  // namespace

std::filesystem::path find_mmproj(Source& source, const Notify& notify) {
  const std::string name = MmprojSearch(source).choose(notify);
  return name.empty() ? std::filesystem::path() : source.neighbour(name);
}

}  // namespace forerun
