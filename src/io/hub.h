#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/notices.h"

namespace forerun {

struct HubId;
class HubRepo;
class HubSession;

// In bytes of one file. `done` starts where an earlier download ended, and reaches `total`. Called often, on
// the caller's thread. What it throws ends the download, which a later one resumes.
using OnProgress = std::function<void(const std::string& file, std::uint64_t done, std::uint64_t total)>;

// The files of a model, a drafter or an adapter, on disk or on the hub. They come in stages, so that a caller
// can refuse them before the weights. Each stage returns a folder or a GGUF file, and downloads what the
// cache lacks for it. A path of an earlier stage is valid until complete() is called.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::string commit() = 0;  // empty for a path
  virtual bool is_complete() = 0;    // whether complete() has no weights to download

  // The configs and the tokenizer. Of a GGUF model, that is the same as headers().
  virtual std::filesystem::path configs() = 0;
  // Also the names, types and shapes of the tensors. Their values may read as zeros.
  virtual std::filesystem::path headers() = 0;
  virtual std::filesystem::path complete() = 0;
};

// What one start-up takes from the Hugging Face hub and its cache. It asks once which commit a branch or tag
// means, and takes all files from that commit. If that is newer than a complete one in the cache, it is an
// *update*, which can be dropped until move_refs(). It must outlive its sources.
class Hub {
 public:
  enum class Weights { kNone, kSafetensors, kOrTorchArchive };

  Hub(Notify notify, OnProgress on_progress);
  ~Hub();

  // `model` is a folder, a GGUF file, a folder with one GGUF model, or a hub id: owner/name, optionally with
  // :quant and @revision. It sends no request yet.
  std::unique_ptr<Source> open_model(const std::string& model, Weights weights);
  // The same for a repository that is no model, and must have just these two files.
  std::unique_ptr<Source> open_files(const std::string& name, const std::string& config,
                                     const std::string& weights);

  // Calls `work`. While that throws an Error and an update is left, drops one and calls it again.
  void attempt(const std::function<void()>& work);
  bool has_updates() const;
  // Drops the update that most likely caused the error. False if none is left.
  bool drop_suspect(const std::string& error);
  void drop_updates(const std::string& reason);
  // Call when the files have proved usable.
  void move_refs();

 private:
  HubRepo& repo_of(const HubId& id);

  std::unique_ptr<HubSession> session_;
  std::vector<std::unique_ptr<HubRepo>> repos_;
};

}  // namespace forerun
