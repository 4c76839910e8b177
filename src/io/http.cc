#include "io/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <ctime>
#include <exception>

#include "base/ascii.h"
#include "base/fail.h"
#include "io/blanks.h"

namespace forerun {
namespace {

constexpr std::size_t kLongestErrorBody = 64 << 10;
constexpr std::size_t kMaxHeaders = 1024;  // libcurl before 8.3 accepts any number

struct Transfer {
  CURL* curl;
  const HttpSink& sink;
  HttpReply reply;
  std::exception_ptr thrown;  // an exception must not unwind through libcurl
};

std::size_t take_header(char* data, std::size_t /*one*/, std::size_t size, void* context) {
  const std::string_view line(data, size);
  const std::size_t colon = line.find(':');
  if (colon == std::string_view::npos) return size;
  const std::string name = in_lower_case(std::string(line.substr(0, colon)));
  auto& headers = static_cast<Transfer*>(context)->reply.headers;
  headers[name] = trimmed(line.substr(colon + 1));
  return headers.size() <= kMaxHeaders ? size : 0;
}

int is_stopped(void* stop, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
               curl_off_t /*sent*/) {
  return static_cast<const std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

std::size_t take_body(char* data, std::size_t /*one*/, std::size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  try {
    if (transfer.reply.status / 100 == 2) {
      transfer.sink(transfer.reply, {data, size});
    } else if (transfer.reply.error_body.size() < kLongestErrorBody) {
      transfer.reply.error_body.append(data, size);
    }
    return size;
  } catch (...) {
    transfer.thrown = std::current_exception();
    return 0;
  }
}

// libcurl reads the proxy variables itself, but not those for CA certificates. Later names take precedence.
void pass_certificate_variables(CURL* curl) {
  const std::pair<const char*, CURLoption> variables[] = {{"CURL_CA_BUNDLE", CURLOPT_CAINFO},
                                                          {"REQUESTS_CA_BUNDLE", CURLOPT_CAINFO},
                                                          {"SSL_CERT_FILE", CURLOPT_CAINFO},
                                                          {"SSL_CERT_DIR", CURLOPT_CAPATH}};
  for (const auto& [name, option] : variables) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') curl_easy_setopt(curl, option, value);
  }
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<std::chrono::seconds> HttpReply::retry_after() const {
  constexpr double kLongest = 1e9;  // seconds; adding this does not overflow a nanosecond clock
  const std::string value = header("retry-after");
  if (value.empty()) return std::nullopt;
  double seconds = 0;
  if (value.find_first_not_of("0123456789.") == std::string::npos) {
    seconds = std::ceil(std::strtod(value.c_str(), nullptr));
  } else {
    const std::time_t until = curl_getdate(value.c_str(), nullptr);
    if (until < 0) return std::nullopt;
    const std::time_t sent = curl_getdate(header("date").c_str(), nullptr);  // our clock may differ
    seconds = std::difftime(until, sent < 0 ? std::time(nullptr) : sent);
  }
  return std::chrono::seconds(std::lround(std::clamp(seconds, 0.0, kLongest)));
}

HttpClient::HttpClient() : curl_(nullptr, curl_easy_cleanup) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started == CURLE_OK) curl_.reset(curl_easy_init());
  if (!curl_) fail("libcurl cannot start; reinstall it, or name a model folder");
}

HttpReply HttpClient::send(const HttpRequest& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    return {.failure = fmt::format("{} is not an HTTP address", request.url)};
  }
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& line : request.headers) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
  const bool posts = !request.body.empty();
  // Otherwise libcurl sends "Expect: 100-continue" for a long body, and waits up to a second for the reply.
  if (posts) headers.reset(curl_slist_append(headers.release(), "Expect:"));
  CURL* curl = curl_.get();
  Transfer transfer{curl, request.sink};
  std::array<char, CURL_ERROR_SIZE> detail{};
  const long milliseconds = request.timeout.count();
  const long seconds = std::chrono::ceil<std::chrono::seconds>(request.timeout).count();

  pass_certificate_variables(curl);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "forerun");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.sink ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  if (posts) {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.c_str());
  } else {
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);  // only downloads gain from a large buffer
  }
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS,
                   request.sink && !request.limits_whole_transfer ? 0L : milliseconds);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, milliseconds);
#if LIBCURL_VERSION_NUM >= 0x075700
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // or a timeout still waits for a silent DNS server
#endif
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_stopped);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &request.stop);
  const CURLcode result = curl_easy_perform(curl);

  HttpReply& reply = transfer.reply;
  const char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) reply.redirect = redirect;
  if (result != CURLE_OK) {
    reply.failure_kind = curl_easy_strerror(result);
    reply.failure = detail[0] != '\0' ? detail.data() : reply.failure_kind;
  }
  reply.timed_out = result == CURLE_OPERATION_TIMEDOUT;
  curl_easy_reset(curl);  // the handle must not keep pointers into this frame
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  return std::move(reply);
}

std::string url_escape(std::string_view text, std::string_view keep) {
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool kept = (byte < 128 && std::isalnum(byte)) || is_among(c, "-._~") || is_among(c, keep);
    escaped += kept ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace forerun
