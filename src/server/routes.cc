#include "server/routes.h"

#include <curl/curl.h>
#include <fmt/chrono.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <nlohmann/json.hpp>
#include <set>

#include "base/ascii.h"
#include "server/api/tokens.h"

namespace forerun::server {
namespace {

constexpr std::string_view kPage =
#include "page.inc"
    ;
constexpr std::string_view kOneModel = "/v1/models/";

const std::map<std::string, RequestHandler::Reader> kGenerating{{"/v1/chat/completions", answer_chat},
                                                                {"/chat/completions", answer_chat},
                                                                {"/v1/completions", answer_completion},
                                                                {"/v1/responses", answer_response},
                                                                {"/v1/messages", answer_message}};
const std::map<std::string, RequestHandler::Query> kQueries{
    {"/tokenize", tokenize}, {"/detokenize", detokenize}, {"/v1/messages/count_tokens", count_tokens}};
const std::set<std::string> kGets{"/", "/health", "/metrics", "/v1/models", "/models"};

// Its time does not tell how much of a key is right.
bool is_same_secret(std::string_view given, std::string_view key) {
  std::size_t difference = given.size() ^ key.size();
  for (std::size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

// In lower case, and without a port, an IPv6 address's brackets or a final dot.
std::string host_name_of(const std::string& host) {
  const bool has_port = std::ranges::count(host, ':') == 1;
  std::string name = host.starts_with('[') ? host.substr(1, host.find(']') - 1)
                                           : host.substr(0, has_port ? host.find(':') : host.size());
  if (name.ends_with('.')) name.pop_back();
  return in_lower_case(std::move(name));
}

std::string machine_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string unescape(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, text.c_str(), 0, nullptr), curl_free);
  return plain.get();
}

}  // namespace

Routes::Routes(RequestHandler& exchanges, const Served& served, const ServeOptions& options,
               bool is_on_loopback)
    : handler_(exchanges),
      served_(served),
      options_(options),
      checks_host_(is_on_loopback && options.api_keys.empty()),
      started_(std::time(nullptr)) {}

Headers Routes::common_headers(const Call& call) const {
  const std::string origin = call.header("origin");
  const std::vector<std::string>& allowed = options_.allowed_origins;
  if (origin.empty() || std::ranges::count(allowed, origin) + std::ranges::count(allowed, "*") == 0)
    return {};
  Headers headers{{"Access-Control-Allow-Origin", origin}, {"Vary", "Origin"}};
  if (call.method == "OPTIONS")
    headers["Access-Control-Allow-Headers"] = call.header("access-control-request-headers");
  return headers;
}

std::optional<int> Routes::key_of(const Call& call) const {
  const std::vector<std::string>& keys = options_.api_keys;
  if (keys.empty()) return 0;
  const std::string authorization = call.header("authorization");
  for (const std::string& given :
       {authorization.substr(authorization.find(' ') + 1), call.header("x-api-key")}) {
    const auto found =
        std::ranges::find_if(keys, [&](const std::string& key) { return is_same_secret(given, key); });
    if (found != keys.end()) return static_cast<int>(found - keys.begin());
  }
  return std::nullopt;
}

// Against DNS rebinding: a web page whose name comes to resolve to 127.0.0.1 counts as of the same origin.
// Browsers always send a Host, so a call without one is no page's.
bool Routes::allows_host(const Call& call) const {
  if (!checks_host_ || !call.headers.contains("host")) return true;
  const std::string name = host_name_of(call.header("host"));
  const auto matches = [&](const std::string& own) { return own == "*" || host_name_of(own) == name; };
  return is_loopback_name(name) || matches(options_.host) || matches(machine_name()) ||
         std::ranges::any_of(options_.allowed_hosts, matches);
}

std::optional<Reply> Routes::screen(const Call& call) const {
  if (!allows_host(call))
    return refuse(
        call, 403,
        fmt::format("the Host {} is not a name of this server; add it to --allowed-hosts, or set --api-key",
                    quote(call.header("host"))));
  // A page may send a plain POST anywhere without asking first. Desktop programs have origins of other
  // schemes.
  const std::string origin = call.header("origin");
  const bool is_own =
      origin.ends_with("://" + call.header("host")) || call.header("sec-fetch-site") == "same-origin";
  const bool asks_first = call.method == "OPTIONS" && !origin.empty();
  if (common_headers(call).empty() &&
      (asks_first || (!is_own && (origin.starts_with("http") || origin == "null"))))
    return refuse(call, 403, "pages of this origin may not call; add it to --allowed-origins");
  if (asks_first) return Reply{};  // a browser sends no key with it
  if (call.path != "/" && call.path != "/health" && !key_of(call)) {
    return ApiError(401, "the API key is missing or wrong; send it as `Authorization: Bearer` or `x-api-key`",
                    "invalid_api_key")
        .reply_to(call);
  }
  const bool takes_post = kGenerating.contains(call.path) || kQueries.contains(call.path);
  if (!takes_post && !kGets.contains(call.path) && !call.path.starts_with(kOneModel)) {
    return refuse(call, 404,
                  fmt::format("there is no route {:.200}; those that generate are /v1/chat/completions, "
                              "/v1/completions, /v1/responses and /v1/messages",
                              call.path));
  }
  const char* method = takes_post ? "POST" : "GET";
  if (call.method == method) return std::nullopt;
  Reply reply = refuse(call, 405, fmt::format("this route takes only {}", method));
  reply.headers["Allow"] = method;
  return reply;
}

Reply Routes::refuse(const Call& call, int status, const std::string& why) const {
  return ApiError(status, why).reply_to(call);
}

void Routes::handle(Call call, std::shared_ptr<Channel> channel) {
  const std::optional<int> key = key_of(call);
  if (const auto route = kGenerating.find(call.path); key && route != kGenerating.end())
    return handler_.generate(route->second, *key, std::move(call), std::move(channel));
  if (const auto route = kQueries.find(call.path); route != kQueries.end())
    return handler_.query(route->second, std::move(call), std::move(channel));
  channel->send(get(call));
}

// With the fields of both APIs.
Json Routes::describe(const std::string& name) const {
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "forerun"},
          {"root", options_.engine.model},
          {"max_model_len", served_.engine.info().max_model_len},
          {"drafter", served_.engine.info().drafter},
          {"type", "model"},
          {"display_name", name},
          {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(started_))}};
}

Reply Routes::get(const Call& call) const {
  if (call.path == "/health") return {.body = R"({"status":"ok"})"};
  if (call.path == "/metrics")
    return {.body = handler_.metrics().text(), .type = "text/plain; version=0.0.4; charset=utf-8"};
  if (call.path == "/") {
    return {.body = std::string(kPage),
            .type = "text/html; charset=utf-8",
            .headers = {{"Content-Security-Policy",
                         "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
                         "connect-src 'self'; img-src data:"}}};
  }
  const std::vector<std::string>& names = served_.names;
  if (call.path.starts_with(kOneModel)) {
    const std::string name = unescape(call.path.substr(kOneModel.size()));
    if (std::ranges::count(names, name) > 0) return {.body = dump_json(describe(name))};
    return ApiError(404, fmt::format("that model is not served here; ask for {}", names[0]),
                    "model_not_found")
        .reply_to(call);
  }
  Json list{{"object", "list"}, {"has_more", false}, {"first_id", names.front()}, {"last_id", names.back()}};
  for (const std::string& name : names) list["data"].push_back(describe(name));
  return {.body = dump_json(list)};
}

}  // namespace forerun::server
