#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/notices.h"

namespace forerun {

struct HubId;
class HubRepo;
class HubSession;

// Reports the download of one file, in bytes. `done` starts where an earlier download ended, and reaches
// `total`. Called often, on the caller's thread. Throwing aborts the download, which can be resumed later.
using OnProgress = std::function<void(const std::string& file, std::uint64_t done, std::uint64_t total)>;

// The files of a model, a drafter or an adapter, on disk or on the hub. They come in stages, so that a caller
// can refuse a model before downloading its weights. Each stage returns a folder or a GGUF file, and
// downloads what the cache lacks for it. An earlier stage's path is valid until complete() is called.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::string commit() = 0;  // empty for a local path
  virtual bool is_complete() = 0;    // whether complete() has no weights to download

  // Stage 1: the configs and the tokenizer. For a GGUF model, this is the same as headers().
  virtual std::filesystem::path configs() = 0;
  // Stage 2: also the tensors' names, types and shapes. Their values may read as zeros.
  virtual std::filesystem::path headers() = 0;
  virtual std::filesystem::path complete() = 0;

  // The files in a GGUF model's folder or repository, among which its mmproj file may be.
  struct Neighbours {
    std::vector<std::string> names;
    std::set<std::string> on_disk;  // those that need no download
    bool is_whole = true;           // false if the hub could not be asked, so that only the cache was listed
  };
  virtual Neighbours neighbours() { return {}; }
  // Stages 2 and 3 for one of those names. A header's path is valid as long as the source.
  virtual std::filesystem::path neighbour_header(const std::string& name) { return neighbour(name); }
  virtual std::filesystem::path neighbour(const std::string& name) { return name; }
};

// Access to the Hugging Face hub and its cache for one start-up. It resolves each branch or tag to a commit
// once, and takes all files from that commit. A commit newer than a complete cached one is an *update*, which
// can be dropped in favour of the cached one until move_refs(). A Hub must outlive its sources.
class Hub {
 public:
  enum class Weights { kNone, kSafetensors, kOrTorchArchive };

  Hub(Notify notify, OnProgress on_progress);
  ~Hub();

  // `model` is a folder, a GGUF file, a folder with one GGUF model, or a hub id: owner/name, optionally with
  // :quant and @revision. It sends no request yet.
  std::unique_ptr<Source> open_model(const std::string& model, Weights weights);
  // Like open_model(), for a repository that is not a model. It needs, and fetches, only these two files.
  std::unique_ptr<Source> open_files(const std::string& name, const std::string& config,
                                     const std::string& weights);

  // Calls `work`. Whenever it throws an Error and an update is left, drops one update and retries.
  void attempt(const std::function<void()>& work);
  bool has_updates() const;
  // Drops the update that most likely caused the error. False if none is left.
  bool drop_suspect(const std::string& error);
  void drop_updates(const std::string& reason);
  // Points the cache's refs at the commits in use. Call it once the files have proved usable.
  void move_refs();

 private:
  HubRepo& repo_of(const HubId& id);

  std::unique_ptr<HubSession> session_;
  std::vector<std::unique_ptr<HubRepo>> repos_;
};

}  // namespace forerun
