#include "server/routes.h"

#include <curl/curl.h>
#include <fmt/chrono.h>

#include <algorithm>
#include <boost/asio/ip/host_name.hpp>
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

const std::map<std::string, RequestHandler::Reader> kModelRoutes{
    {"/v1/chat/completions", answer_chat},  {"/chat/completions", answer_chat},
    {"/v1/completions", answer_completion}, {"/v1/responses", answer_response},
    {"/v1/messages", answer_message},       {"/v1/embeddings", answer_embeddings},
    {"/embeddings", answer_embeddings},     {"/v1/rerank", answer_rerank},
    {"/v2/rerank", answer_rerank},          {"/rerank", answer_rerank}};
const std::map<std::string, RequestHandler::Query> kQueries{
    {"/tokenize", tokenize}, {"/detokenize", detokenize}, {"/v1/messages/count_tokens", count_tokens}};
const std::set<std::string> kGets{"/", "/health", "/metrics", "/v1/models", "/models"};

// A constant-time comparison, so timing does not reveal how much of a key is right.
bool is_same_secret(std::string_view given, std::string_view key) {
  std::size_t difference = given.size() ^ key.size();
  for (std::size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  return difference == 0;
}

// Normalizes a Host header: lower case, without a port, IPv6 brackets or a final dot.
std::string host_name_of(const std::string& host) {
  const bool has_port = std::ranges::count(host, ':') == 1;
  std::string name = host.starts_with('[') ? host.substr(1, host.find(']') - 1)
                                           : host.substr(0, has_port ? host.find(':') : host.size());
  if (name.ends_with('.')) name.pop_back();
  return in_lower_case(std::move(name));
}

std::string unescape(const std::string& text) {
  const std::unique_ptr<char, decltype(&curl_free)> plain(
      curl_easy_unescape(nullptr, text.c_str(), 0, nullptr), curl_free);
  return plain.get();
}

}  // namespace

Routes::Routes(RequestHandler& handler, const ServedModel& served, const ServeOptions& options,
               bool is_on_loopback)
    : handler_(handler),
      served_(served),
      options_(options),
      checks_host_(is_on_loopback && options.api_keys.empty()),
      started_(std::time(nullptr)) {}

Headers Routes::common_headers(const HttpRequest& request) const {
  const std::string origin = request.header("origin");
  const std::vector<std::string>& allowed = options_.allowed_origins;
  if (origin.empty() || std::ranges::count(allowed, origin) + std::ranges::count(allowed, "*") == 0)
    return {};
  Headers headers{{"Access-Control-Allow-Origin", origin}, {"Vary", "Origin"}};
  if (request.method == "OPTIONS")
    headers["Access-Control-Allow-Headers"] = request.header("access-control-request-headers");
  return headers;
}

std::optional<std::string> Routes::key_of(const HttpRequest& request) const {
  const std::vector<std::string>& keys = options_.api_keys;
  if (keys.empty()) return "";
  const std::string authorization = request.header("authorization");
  for (const std::string& given :
       {authorization.substr(authorization.find(' ') + 1), request.header("x-api-key")}) {
    if (std::ranges::any_of(keys, [&](const std::string& key) { return is_same_secret(given, key); }))
      return given;
  }
  return std::nullopt;
}

// Guards against DNS rebinding, in which a page's name comes to resolve to 127.0.0.1 and so passes as the
// same origin. Browsers always send a Host, so a request without one does not come from a page.
bool Routes::allows_host(const HttpRequest& request) const {
  if (!checks_host_ || !request.headers.contains("host")) return true;
  const std::string name = host_name_of(request.header("host"));
  const auto matches = [&](const std::string& own) { return own == "*" || host_name_of(own) == name; };
  return is_loopback_name(name) || matches(options_.host) || matches(boost::asio::ip::host_name()) ||
         std::ranges::any_of(options_.allowed_hosts, matches);
}

std::optional<Reply> Routes::check_head(const HttpRequest& request) const {
  if (!allows_host(request))
    return refuse(
        request, 403,
        fmt::format("the Host {} is not a name of this server; add it to --allowed-hosts, or set --api-key",
                    quote(request.header("host"))));
  // A page may send a simple POST anywhere without a CORS preflight. Desktop apps use other origin schemes.
  const std::string origin = request.header("origin");
  const bool is_own =
      origin.ends_with("://" + request.header("host")) || request.header("sec-fetch-site") == "same-origin";
  const bool is_preflight = request.method == "OPTIONS" && !origin.empty();
  if (common_headers(request).empty() &&
      (is_preflight || (!is_own && (origin.starts_with("http") || origin == "null"))))
    return refuse(request, 403, "pages of this origin may not call; add it to --allowed-origins");
  if (is_preflight) return Reply{};  // a preflight carries no API key
  if (request.path != "/" && request.path != "/health" && !key_of(request)) {
    return ApiError(401, "the API key is missing or wrong; send it as `Authorization: Bearer` or `x-api-key`",
                    "invalid_api_key")
        .reply_to(request);
  }
  const bool takes_post = kModelRoutes.contains(request.path) || kQueries.contains(request.path);
  if (!takes_post && !kGets.contains(request.path) && !request.path.starts_with(kOneModel)) {
    return refuse(request, 404,
                  fmt::format("there is no route {:.200}; those that run the model are /v1/chat/completions, "
                              "/v1/completions, /v1/responses, /v1/messages, /v1/embeddings and /v1/rerank",
                              request.path));
  }
  const char* method = takes_post ? "POST" : "GET";
  if (request.method == method) return std::nullopt;
  Reply reply = refuse(request, 405, fmt::format("this route takes only {}", method));
  reply.headers["Allow"] = method;
  return reply;
}

Reply Routes::refuse(const HttpRequest& request, int status, const std::string& why) const {
  return ApiError(status, why).reply_to(request);
}

void Routes::handle(HttpRequest request, std::shared_ptr<Connection> connection) {
  const std::optional<std::string> key = key_of(request);
  if (const auto route = kModelRoutes.find(request.path); key && route != kModelRoutes.end())
    return handler_.generate(route->second, *key, std::move(request), std::move(connection));
  if (const auto route = kQueries.find(request.path); route != kQueries.end())
    return handler_.query(route->second, std::move(request), std::move(connection));
  connection->send(get(request));
}

// A model's entry, with the fields of both OpenAI's and Anthropic's API.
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

Reply Routes::get(const HttpRequest& request) const {
  if (request.path == "/health") return {.body = R"({"status":"ok"})"};
  if (request.path == "/metrics")
    return {.body = handler_.metrics().text(), .type = "text/plain; version=0.0.4; charset=utf-8"};
  if (request.path == "/") {
    return {.body = std::string(kPage),
            .type = "text/html; charset=utf-8",
            .headers = {{"Content-Security-Policy",
                         "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
                         "connect-src 'self'; img-src data:"}}};
  }
  const std::vector<std::string>& names = served_.names;
  if (request.path.starts_with(kOneModel)) {
    const std::string name = unescape(request.path.substr(kOneModel.size()));
    if (std::ranges::count(names, name) > 0) return {.body = dump_json(describe(name))};
    return ApiError(404, fmt::format("that model is not served here; ask for {}", names[0]),
                    "model_not_found")
        .reply_to(request);
  }
  Json list{{"object", "list"}, {"has_more", false}, {"first_id", names.front()}, {"last_id", names.back()}};
  for (const std::string& name : names) list["data"].push_back(describe(name));
  return {.body = dump_json(list)};
}

}  // namespace forerun::server
