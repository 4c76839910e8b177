#include "io/link_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/host_memory.h"
#include "io/fields.h"

namespace forerun {

std::string LinkReader::file_of(std::string image) {
  if (!is_link(image)) return image;
  if (++links_ > limits_.links) fail("the request has over {} links; send fewer", limits_.links);
  std::optional<std::string> file;
  if (is_web_link(image)) {
    file = download(rules_.check_web_link(image));
  } else {
    file = rules_.read_file_link(image, room());
    if (!file) refuse_size(room());
    bytes_ += file->size();
  }
  // A request keeps its files while it waits, and under a cgroup no allocation fails.
  constexpr std::size_t kSmallFile = 256 << 10;
  if (file->size() > kSmallFile && free_host_memory() < 8 * file->size()) throw std::bad_alloc();
  return *std::move(file);
}

std::size_t LinkReader::room() const {
  return std::min(limits_.file_bytes, limits_.request_bytes - std::min(bytes_, limits_.request_bytes));
}

void LinkReader::refuse_size(std::size_t room) const {
  if (room == limits_.file_bytes) fail("its file is over {} bytes; shrink it", limits_.file_bytes);
  fail("the request's linked files are over {} bytes in all; send fewer", limits_.request_bytes);
}

// The errors may become notes in a prompt. So they quote no time or address that would differ in the next
// turn.
std::string LinkReader::download(LinkRules::WebAddress address) {
  using Seconds = std::chrono::duration<double>;
  const std::size_t most_bytes = room();
  const std::string host = quote(address.host);
  const Clock::time_point start = Clock::now();
  const Clock::duration time = std::min<Clock::duration>(limits_.link_time, limits_.request_time - waited_);
  if (most_bytes == 0) refuse_size(0);
  std::string file;
  HttpReply reply;
  try {
    reply = get(std::move(address), start + time, [&](const HttpReply&, std::string_view piece) {
      bytes_ += piece.size();
      if (file.size() + piece.size() > most_bytes) refuse_size(most_bytes);
      file += piece;
    });
  } catch (const Error&) {
    waited_ += Clock::now() - start;
    throw;
  }
  waited_ += Clock::now() - start;
  if (reply.timed_out && time < limits_.link_time)
    fail("the request's links took over {} seconds in all; send data URLs",
         Seconds(limits_.request_time).count());
  if (reply.timed_out)
    fail("{} did not send it within {} seconds; try again, or send a data URL", host,
         Seconds(limits_.link_time).count());
  if (!reply.failure.empty())
    fail("its download from {} failed ({}); check the link, or send a data URL", host, reply.failure_kind);
  if (reply.status != 200)
    fail("{} answered with the status {}; check the link, or send a data URL", host, reply.status);
  return file;
}

HttpReply LinkReader::get(LinkRules::WebAddress address, Clock::time_point deadline, const HttpSink& sink) {
  if (!client_) client_.emplace();
  for (int redirects = 0; redirects <= limits_.redirects; ++redirects) {
    if (stop_.stop_requested()) fail("the request was cancelled");
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (left.count() <= 0) return {.timed_out = true};
    HttpReply reply = client_->send(
        {.url = address.url, .timeout = left, .sink = sink, .limits_whole_transfer = true, .stop = stop_});
    if (reply.redirect.empty() || !reply.failure.empty()) return reply;
    address = rules_.check_redirect(address, reply.redirect);
  }
  fail("its link redirects over {} times; link to the file itself", limits_.redirects);
}

}  // namespace forerun
