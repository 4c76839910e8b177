#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/ascii.h"

namespace forerun {

inline bool is_web_link(std::string_view text) {
  const std::string start = in_lower_case(std::string(text.substr(0, 8)));
  return start.starts_with("http://") || start.starts_with("https://");
}

// Whether the text is an http, https or file URL. No image file starts like one.
inline bool is_link(std::string_view text) {
  return is_web_link(text) || in_lower_case(std::string(text.substr(0, 5))) == "file:";
}

// The hosts and the folder that a request's links may name. By default there are none. Thread-safe. The
// errors about a link read well after a prefix such as "image 2: ".
class LinkRules {
 public:
  struct WebAddress {
    std::string url;   // normalized, with its scheme in lower case
    std::string host;  // in lower case, without the port
  };

  LinkRules() = default;
  // A host is NAME, for the standard ports, or NAME:PORT. `folder` may be empty.
  LinkRules(const std::vector<std::string>& hosts, const std::string& folder);

  // Throws unless the link is an http or https URL of an allowed host. It does not use the network.
  WebAddress check_web_link(std::string_view link) const;
  // Checks the target of a redirect, which must stay on its host.
  WebAddress check_redirect(const WebAddress& from, std::string_view target) const;
  // Reads a regular file inside the folder, or nullopt if it is over `most_bytes`. Every other path gets the
  // same error, whether or not it exists.
  std::optional<std::string> read_file_link(std::string_view link, std::size_t most_bytes) const;

 private:
  std::set<std::string> hosts_;        // NAME or NAME:PORT, normalized
  std::filesystem::path folder_;       // absolute, as the operator spelled it
  std::filesystem::path real_folder_;  // with symbolic links resolved
};

}  // namespace forerun
